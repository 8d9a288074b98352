# A small base image for pods: CUDA's runtime, sshd, Python and uv. fleetd sets the start command itself.
# Give it to `fleetd image --base`, or name it under pods.image.
FROM nvidia/cuda:12.8.1-base-ubuntu24.04

# With no host keys: each pod is given its own.
RUN apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates curl git openssh-server openssl python3 python3-venv && \
    rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir uv
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
