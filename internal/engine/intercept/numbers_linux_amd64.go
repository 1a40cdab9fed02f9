package intercept

import "golang.org/x/sys/unix"

// These are the system calls that not every architecture has.
const sysChmod, sysFstatat, sysRenameat = unix.SYS_CHMOD, unix.SYS_NEWFSTATAT, unix.SYS_RENAMEAT
