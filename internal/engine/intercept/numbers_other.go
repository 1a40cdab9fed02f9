//go:build linux && !amd64 && !arm64

package intercept

// These are the numbers of no system calls, since nothing is intercepted on other architectures.
const sysChmod, sysFstatat, sysRenameat = 1 << 20, 1<<20 + 1, 1<<20 + 2
