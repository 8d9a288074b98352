"""`bucket`: where it is, and the keys to it, found as the AWS command line finds them."""

import os
import re

from fleetd.shared.errors import UserError
from fleetd.shared.spec import BucketAccess

SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ADDRESS = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/(?!\.\.?(?:/|$))[\w.=+-]+)*)/?")


def parse_bucket(text: str) -> str:
    if not _ADDRESS.fullmatch(text):
        raise ValueError(
            "must be like s3://my-bucket or s3://my-bucket/evals; another store's address goes in AWS_ENDPOINT_URL"
        )
    return text.rstrip("/")


def bucket_access(address: str, grid: str) -> BucketAccess:
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        session = Session()
        # On a laptop, asking for a cloud machine's role only times out.
        session.get_component("credential_provider").remove("iam-role")
        if (found := session.get_credentials()) is None:
            raise UserError('"bucket" needs keys. Export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.')
        keys = found.get_frozen_credentials()
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        endpoint = session.create_client("s3", region_name=region).meta.endpoint_url
    except (BotoCoreError, ClientError, ValueError) as error:
        raise UserError(f'can\'t use "bucket": {error}') from None
    name, _, folder = address.removeprefix("s3://").partition("/")
    prefix = "".join(f"{part}/" for part in (folder, re.sub(r"[^A-Za-z0-9_.-]+", "-", grid)) if part)
    url, key_id, secret = f"{endpoint.rstrip('/')}/{name}", str(keys.access_key), str(keys.secret_key)
    return BucketAccess(url=url, prefix=prefix, region=region, key_id=key_id, secret=secret, token=keys.token)
