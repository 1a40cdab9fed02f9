//go:build linux && !amd64

package intercept

// sysChmod is the number of no system call, since arm64 has only fchmodat.
const sysChmod = 1 << 20
