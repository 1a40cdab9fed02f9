//go:build linux

package container

import (
	"bytes"
	"io"
	"io/fs"
	"sync"
)

// A trialImage is a [provider.MemoryImage] in this process's memory, for the checkpoint of an empty sandbox.
type trialImage struct {
	mu    sync.Mutex
	files map[string]*trialFile
}

type trialFile struct{ bytes.Buffer }

func (*trialFile) Close() error { return nil }

func (m *trialImage) create(name string) (io.WriteCloser, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[name] = new(trialFile)
	return m.files[name], nil
}

func (m *trialImage) Open(name string) (*io.SectionReader, error) {
	file := m.files[name]
	if file == nil {
		return nil, fs.ErrNotExist
	}
	return io.NewSectionReader(bytes.NewReader(file.Bytes()), 0, int64(file.Len())), nil
}

func (*trialImage) Close() {}
