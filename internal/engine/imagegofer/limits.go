//go:build linux

package imagegofer

import (
	"errors"
	"fmt"
	"io"

	"github.com/sandbox/sandbox/provider"
)

// The owner decrypts, encrypts and stores outside the sandbox's limits, so what a gofer may ask of it is bounded.
const (
	// readsPerByte is how often a file may be read in full. A sound kernel reads it once.
	readsPerByte = 4
	// leastCharge is what a shorter transfer counts as, so that their number is bounded too.
	leastCharge = 4 << 10
)

var errReadTooOften = errors.New("the guest's kernel keeps reading its saved memory")

// An allowance is how many more bytes may be transferred. Only one [Server] may use it.
type allowance int64

// spend counts the transfer of p, and reports whether there was room for it.
func (a *allowance) spend(p []byte) bool {
	*a -= allowance(max(len(p), leastCharge))
	return *a >= 0
}

// Reading returns the Files of an image that is read with open. Each may be read only a few times over.
func Reading(open func(name string) (*io.SectionReader, error)) Files {
	return Files{Open: func(name string) (*io.SectionReader, error) {
		file, err := open(name)
		if err != nil {
			return nil, err
		}
		left := allowance(readsPerByte * max(file.Size(), maxTransfer))
		return io.NewSectionReader(limitedReader{file, &left}, 0, file.Size()), nil
	}}
}

type limitedReader struct {
	io.ReaderAt
	left *allowance
}

func (r limitedReader) ReadAt(p []byte, offset int64) (int, error) {
	if !r.left.spend(p) {
		return 0, errReadTooOften
	}
	return r.ReaderAt.ReadAt(p, offset)
}

// Writing returns the Files of an image that is written with create. Together they may take maxSize bytes.
func Writing(create provider.CreateFunc, maxSize int64) Files {
	left := allowance(maxSize)
	return Files{Create: func(name string) (io.WriteCloser, error) {
		file, err := create(name)
		if err != nil {
			return nil, err
		}
		return limitedWriter{file, &left}, nil
	}}
}

type limitedWriter struct {
	io.WriteCloser
	left *allowance
}

func (w limitedWriter) Write(p []byte) (int, error) {
	if !w.left.spend(p) {
		return 0, fmt.Errorf("%w: the checkpoint is larger than the sandbox's memory and disk can be", provider.ErrLimit)
	}
	return w.WriteCloser.Write(p)
}
