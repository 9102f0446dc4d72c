#!/bin/bash
# Builds the image with buildah and runs the gateway in it. Run it as root.
# BASE names an image to build on. Without it, debootstrap makes one, so no image registry is needed.
# ROOTFS names a folder that debootstrap has already filled.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
chmod 755 "$work"
trap 'rm -rf --one-file-system "$work"' EXIT
export BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs)

if [ -z "${BASE:-}" ]; then
    if [ -z "${ROOTFS:-}" ]; then
        ROOTFS=$work/rootfs
        debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$ROOTFS" >/dev/null
    fi
    BASE=localhost/warmline-base
    base=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$base" "$ROOTFS" /
    # The build trusts what this machine trusts.
    "${buildah[@]}" add --quiet "$base" /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
    "${buildah[@]}" commit --quiet --rm "$base" "$BASE" >/dev/null
fi

"${buildah[@]}" build --quiet --build-arg "BASE=$BASE" --file deploy/Dockerfile --tag localhost/warmline .
container=$("${buildah[@]}" from --pull-never localhost/warmline)
"${buildah[@]}" run "$container" -- python3 - <deploy/smoke.py
"${buildah[@]}" run "$container" -- warmline demo
echo "The image works."
