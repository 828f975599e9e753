# Sourced by .ci/run after webgpu.sh: an sshd, and an Arm Python under qemu for the tests to put behind it.
# shellcheck shell=bash disable=SC2154

export NORMCHECK_TEST_BOARD=$tools/board
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
if ! command -v ssh >/dev/null; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends openssh-client
fi
# An sshd that root starts does not run without these.
if [ -z "$as_root" ]; then
    id sshd >/dev/null 2>&1 || useradd --system --no-create-home --home-dir /run/sshd --shell /usr/sbin/nologin sshd
    mkdir -p /run/sshd
fi

if [ ! -e "$NORMCHECK_TEST_BOARD/whole" ]; then
    rm -rf "$NORMCHECK_TEST_BOARD"
    mkdir -p "$NORMCHECK_TEST_BOARD/debian"
    # Unpacked and not installed, which would open port 22 and register qemu with the kernel.
    (
        cd "$NORMCHECK_TEST_BOARD/debian" || exit
        download() { apt-get download -qq openssh-server libwrap0 qemu-user-static libc6-arm64-cross; }
        download 2>/dev/null || { $as_root apt-get update -qq && download; }
        dpkg --fsys-tarfile qemu-user-static*.deb | tar --extract ./usr/bin/qemu-aarch64-static
        rm qemu-user-static*.deb
        for package in *.deb; do dpkg --extract "$package" . && rm "$package"; done
    )
    from_conda_forge --prefix "$NORMCHECK_TEST_BOARD/python" --platform linux-aarch64 --no-pyc python=3.11
    "$uv" pip install --quiet --python python3 --python-platform aarch64-manylinux_2_34 --python-version 3.11 \
        --target "$NORMCHECK_TEST_BOARD/python/lib/python3.11/site-packages" --no-deps numpy==2.4.6 onnxruntime==1.32.0
    # Compiled by this machine's Python, which is the same version and many times as fast.
    python3 -m compileall -q -x '/(tests?|idlelib|lib2to3|pip|setuptools|tools|transformers|quantization|f2py)/' \
        "$NORMCHECK_TEST_BOARD/python/lib/python3.11" >/dev/null || true
    touch "$NORMCHECK_TEST_BOARD/whole"
fi
