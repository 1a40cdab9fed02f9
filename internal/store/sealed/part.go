package sealed

import (
	"errors"

	"github.com/sandbox/sandbox/provider"
)

// maxHoles bounds the sum of a file's holes.
const maxHoles = 1 << 50

// shortHole is the longest hole that does not end a block, so that a sparse file does not get a segment for each run.
var shortHole = make([]byte, 256<<10)

var errMisplaced = errors.New("the contents belong to no file, or have no valid size")

// A PartWriter is a [provider.TreeWriter] that adds names to one part of a sealed tree. It keeps only directories and
// regular files, without their attributes, since an engine that was taken over may have left links. Several may be in
// use at once, also for one part.
type PartWriter struct {
	writer *Writer
	part   string
	// file is nil unless the last entry was a regular file.
	file *newFile
	// block has the file's bytes that no worker has yet, or is nil.
	block *block
}

// Part returns a new writer for the named part. It must be closed.
func (w *Writer) Part(name string) *PartWriter { return &PartWriter{writer: w, part: name} }

// Entry implements [provider.TreeWriter].
func (p *PartWriter) Entry(e provider.Entry) error {
	if e.Omitted != nil {
		return e.Omitted
	}
	if err := p.Close(); err != nil {
		return err
	}
	if !e.Mode.IsDir() && !e.Mode.IsRegular() {
		return nil
	}
	f := &newFile{entry: entry{Part: p.part, Path: e.Path, IsDir: e.Mode.IsDir(), SameAs: e.SameAs}}
	if !f.IsDir && f.SameAs == "" {
		p.file = f
	}
	w := p.writer
	w.mu.Lock()
	w.files = append(w.files, f)
	w.mu.Unlock()
	return w.take(chunkSize + len(e.Path) + len(e.SameAs))
}

// Data implements [provider.TreeWriter].
func (p *PartWriter) Data(data []byte) error {
	if p.file == nil {
		return errMisplaced
	}
	for len(data) > 0 {
		if p.block == nil {
			p.block, _ = p.writer.blocks.Get().(*block)
		}
		n := min(len(data), blockSize-len(p.block.data))
		p.block.data = append(p.block.data, data[:n]...)
		data = data[n:]
		if len(p.block.data) < blockSize {
			continue
		}
		if err := p.flush(); err != nil {
			return err
		}
	}
	return nil
}

// Hole implements [provider.TreeWriter].
func (p *PartWriter) Hole(size int64) error {
	if p.file == nil || size <= 0 || size > maxHoles-p.file.holes {
		return errMisplaced
	}
	if size <= int64(len(shortHole)) {
		return p.Data(shortHole[:size])
	}
	p.file.holes += size
	if err := p.flush(); err != nil {
		return err
	}
	p.file.runs = append(p.file.runs, &[]chunk{{size: size}})
	return p.writer.take(pageSize)
}

// Close ends the current file.
func (p *PartWriter) Close() error {
	err := p.flush()
	p.file = nil
	return err
}

// flush gives the block to a worker, and waits if none is free.
func (p *PartWriter) flush() error {
	w, b := p.writer, p.block
	if b == nil {
		return nil
	}
	p.block = nil
	if err := w.take(len(b.data)); err != nil {
		return err
	}
	run := new([]chunk)
	p.file.runs = append(p.file.runs, run)
	w.workers.Go(func() (err error) {
		*run, err = w.sealBlock(b)
		b.data = b.data[:0]
		w.blocks.Put(b)
		return err
	})
	return nil
}
