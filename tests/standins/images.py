"""Images, as shell text that changes a copy of this machine's root."""

BUSYBOX = """
busybox=$(command -v busybox)
for applet in $("$busybox" --list); do ln -sf "$busybox" "/usr/local/bin/$applet"; done
rm -f /usr/local/bin/python* /usr/bin/python* /usr/bin/curl /usr/bin/wget /usr/bin/perl /bin/bash /usr/bin/bash
sed -i '/^root:/s,[^:]*$,/bin/sh,' /etc/passwd
ln -sf "$busybox" /bin/sh
"""
DASH = """
rm -f /bin/bash /usr/bin/bash /usr/bin/curl /usr/bin/wget
sed -i '/^root:/s,[^:]*$,/bin/sh,' /etc/passwd
ln -sf "$(command -v dash)" /bin/sh
"""
# Greets at every login, as many images do.
CHATTY = "echo 'echo Welcome to the pod' >/root/.bashrc\n"
# Its package manager has no lists until it is updated, and the first update fails.
NO_SSHD = """
mv /usr/sbin/sshd /var/cache/sshd
cat >/usr/local/bin/apt-get <<'END'
#!/bin/sh
case "$*" in
update*) [ -e /tmp/tried ] && touch /tmp/lists || { touch /tmp/tried; exit 100; } ;;
install*-y*openssh-server) [ -e /tmp/lists ] && mv /var/cache/sshd /usr/sbin/sshd ;;
*) exit 100 ;;
esac
END
chmod +x /usr/local/bin/apt-get
"""
# Its first archive is cut short, and its second takes seven seconds.
SLOW_TAR = """
cat >/usr/local/bin/tar <<'END'
#!/bin/sh
if [ "$1" = -cf ] && mkdir /tmp/cut; then /bin/tar "$@" | head -c 700; exit; fi
[ "$1" != -cf ] || sleep 7
exec /bin/tar "$@"
END
chmod +x /usr/local/bin/tar
"""

# The watchdog's HTTP client is curl on the stock image, wget on busybox, and Python on dash.
IMAGES = {
    "stock": CHATTY,
    "quiet": "rm -f /root/.bashrc\n",
    "busybox": BUSYBOX,
    "dash": DASH,
    "no-sshd": NO_SSHD,
    "slow-tar": SLOW_TAR,
}
