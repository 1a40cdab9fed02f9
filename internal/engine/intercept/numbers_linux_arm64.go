package intercept

import "golang.org/x/sys/unix"

// sysChmod is the number of no system call, since arm64 has only fchmodat.
const sysChmod, sysFstatat, sysRenameat = 1 << 20, unix.SYS_FSTATAT, unix.SYS_RENAMEAT
