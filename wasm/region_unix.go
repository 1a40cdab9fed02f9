//go:build unix

package wasm

import "golang.org/x/sys/unix"

// A region is memory outside Go's heap. It grows without a copy, and goes back
// to the system as soon as its command exits.
type region struct {
	most     uint64
	reserved []byte
}

// grow makes the first size bytes usable, and returns them. The first call reserves r.most bytes of address space.
func (r *region) grow(size uint64) (_ []byte, err error) {
	if size == 0 {
		return []byte{}, nil
	}
	if r.reserved == nil {
		if r.reserved, err = unix.Mmap(-1, 0, int(r.most), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
			return nil, err
		}
		preferHugePages(r.reserved)
	}
	return r.reserved[:size:size], unix.Mprotect(r.reserved[:size], unix.PROT_READ|unix.PROT_WRITE)
}

func (r *region) free() {
	if r.reserved != nil {
		_ = unix.Munmap(r.reserved) // Munmap fails only for a region that Mmap did not return
	}
}
