//go:build !unix

package wasm

// A region is memory on Go's heap.
type region struct {
	most   uint64
	memory []byte
}

func (r *region) grow(size uint64) ([]byte, error) {
	r.memory = append(r.memory, make([]byte, int(size)-len(r.memory))...)
	return r.memory, nil
}

func (r *region) free() { r.memory = nil }
