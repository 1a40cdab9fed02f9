package wasm

import "golang.org/x/sys/unix"

// preferHugePages asks the kernel to fill memory 2 MiB at a time. A fault for each small page is a third of a short
// command's time. A huge page never reaches beyond the usable part of a region, all of which is charged already.
func preferHugePages(memory []byte) {
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // a kernel may have none
}
