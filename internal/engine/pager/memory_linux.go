package pager

import (
	"bytes"
	"errors"
	"io"
	"slices"
)

// blockSize is how much is read at a time: for a fault, since a guest usually wants a page's neighbours next, and
// between two looks at the events.
const blockSize = 64 << 10

var (
	zeroBlock [blockSize]byte

	errOutside = errors.New("the monitor asked for memory that the machine does not have")
)

// A readError is a failure of the image, as opposed to one of the monitor.
type readError struct{ error }

func (e readError) Unwrap() error { return e.error }

// A memory tracks which of a machine's pages the image has yet to supply. One goroutine uses it.
type memory struct {
	fd      userfault
	regions []region
	image   io.ReaderAt
	// settled has a bit for each page of the image. The bit is set once the page is either in place or rightly zero.
	settled []uint64
	buffer  []byte
}

func newMemory(fd userfault, regions []region, image *io.SectionReader) *memory {
	return &memory{
		fd: fd, regions: regions, image: image,
		settled: make([]uint64, uint64(image.Size())/pageSize/64+1), buffer: make([]byte, blockSize),
	}
}

func (m *memory) isSettled(offset uint64) bool {
	page := offset / pageSize
	return m.settled[page/64]&(1<<(page%64)) != 0
}

func (m *memory) settle(offset, size uint64) {
	for page := offset / pageSize; page < (offset+size)/pageSize; page++ {
		m.settled[page/64] |= 1 << (page % 64)
	}
}

// remove notes that the guest has given up the memory from start to end, as to its balloon. That reads as zeros now.
func (m *memory) remove(start, end uint64) (size uint64) {
	for _, r := range m.regions {
		if from, to := max(start, r.Address), min(end, r.Address+r.Size); from < to {
			m.settle(r.Offset+from-r.Address, to-from)
			size += to - from
		}
	}
	return size
}

// resolve lets a thread that has faulted at address go on. It returns the number of pages that it read.
func (m *memory) resolve(address uint64) (pages int64, err error) {
	i := slices.IndexFunc(m.regions, func(r region) bool { return address >= r.Address && address-r.Address < r.Size })
	if i < 0 {
		return 0, errOutside
	}
	r := m.regions[i]
	address -= address % pageSize
	if within := address - r.Address; !m.isSettled(r.Offset + within) {
		if pages, err = m.load(r, within-within%blockSize); err != nil {
			return pages, err
		}
	}
	return pages, m.fd.zeroIfAbsent(address)
}

// load settles the block that starts so many bytes within r. It returns the number of pages that it read.
func (m *memory) load(r region, within uint64) (pages int64, _ error) {
	block, offset := m.buffer[:min(blockSize, r.Size-within)], r.Offset+within
	size := uint64(len(block))
	var first uint64
	for first < size && m.isSettled(offset+first) {
		first += pageSize
	}
	if first == size {
		return 0, nil
	}
	if n, err := m.image.ReadAt(block, int64(offset)); n < len(block) {
		return 0, readError{err}
	}
	pages = int64(size / pageSize)

	// Zeros are not installed, so that they take no memory until the guest writes there.
	isWanted := func(at uint64) bool {
		return at < size && !m.isSettled(offset+at) && !bytes.Equal(block[at:at+pageSize], zeroBlock[:pageSize])
	}
	for start := first; start < size; {
		end := start
		for isWanted(end) {
			end += pageSize
		}
		if end > start {
			installed, err := m.fd.install(r.Address+within+start, block[start:end])
			m.settle(offset+start, installed)
			if err != nil {
				return pages, err
			}
		}
		start = end + pageSize
	}
	m.settle(offset, size)
	return pages, nil
}
