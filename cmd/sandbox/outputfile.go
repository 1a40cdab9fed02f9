package main

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// maxOutputFile is the size at which an outputFile starts afresh. The one before it is kept too.
const maxOutputFile = 8 << 20

// olderSuffix ends the name of that earlier file.
const olderSuffix = ".1"

// An outputFile holds what the command of a `sandbox run -d` has printed, for `sandbox logs`. Each of its lines is an
// outputPiece in JSON.
type outputFile struct {
	path string
	// isTemporary says that the sandbox has no name, so the file goes when that ends.
	isTemporary bool

	// mu guards file and size.
	mu   sync.Mutex
	file *os.File
	size int64
}

type outputPiece struct {
	Stderr bool   `json:"stderr,omitzero"`
	Data   []byte `json:"data"`
}

// outputPath returns the file for the sandbox with a name or an id.
func outputPath(name string) (string, error) {
	if err := catalog.CheckName(name); err != nil {
		return "", err
	}
	dir, err := state.Default()
	return filepath.Join(dir, "output", catalog.FileName("of", name)+".jsonl"), err
}

// createOutput goes on with the file of an earlier run, if there is one.
func createOutput(name string, isTemporary bool) (*outputFile, error) {
	path, err := outputPath(name)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	o := &outputFile{path: path, isTemporary: isTemporary}
	return o, o.open()
}

func (o *outputFile) open() (err error) {
	if o.file, err = os.OpenFile(o.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return err
	}
	o.size, err = o.file.Seek(0, io.SeekEnd)
	return err
}

// add drops a piece that the disk has no room for, since an error would kill the command.
func (o *outputFile) add(piece outputPiece) {
	line, _ := json.Marshal(piece) // bytes always encode
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.size >= maxOutputFile {
		o.file.Close()
		_ = os.Rename(o.path, o.path+olderSuffix)
		_ = o.open()
	}
	// The line starts with its break, so that a torn line before it spoils only itself.
	n, _ := o.file.Write(slices.Concat([]byte("\n"), line, []byte("\n")))
	o.size += int64(n)
}

// stream returns a writer for one of the command's two outputs.
func (o *outputFile) stream(isStderr bool) io.Writer { return outputWriter{o, isStderr} }

type outputWriter struct {
	file     *outputFile
	isStderr bool
}

func (w outputWriter) Write(data []byte) (int, error) {
	w.file.add(outputPiece{w.isStderr, data})
	return len(data), nil
}

// finish may be called on nil. The file stays open for the program's last messages.
func (o *outputFile) finish() {
	if o != nil && o.isTemporary {
		os.Remove(o.path)
		os.Remove(o.path + olderSuffix)
	}
}

// removeOutput deletes a sandbox's output, if it has any.
func removeOutput(name string) {
	if path, err := outputPath(name); err == nil {
		(&outputFile{path: path, isTemporary: true}).finish()
	}
}

// An outputReader reads an outputFile that may still grow.
type outputReader struct {
	path string
	file *os.File
	// partial is the start of a line whose end has not been written.
	partial []byte
}

// openOutput starts at the oldest output that is kept.
func openOutput(name string) (*outputReader, error) {
	path, err := outputPath(name)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(path + olderSuffix)
	if err != nil {
		file, err = os.Open(path)
	}
	return &outputReader{path: path, file: file}, err
}

// readNew returns the pieces that have been added since the last call.
func (r *outputReader) readNew() (pieces []outputPiece, _ error) {
	for {
		// This is asked first, since nothing more is written to a file once another has its name.
		next := r.openSuccessor()
		text, err := io.ReadAll(r.file)
		if err != nil {
			return nil, err
		}
		text = append(r.partial, text...)
		end := bytes.LastIndexByte(text, '\n') + 1
		r.partial = text[end:]
		for line := range bytes.Lines(text[:end]) {
			if piece := (outputPiece{}); json.Unmarshal(line, &piece) == nil {
				pieces = append(pieces, piece)
			}
		}
		if next == nil {
			return pieces, nil
		}
		r.file.Close()
		r.file = next
	}
}

// openSuccessor returns the file that has taken the place of r.file, or nil.
func (r *outputReader) openSuccessor() *os.File {
	current, err := r.file.Stat()
	named, namedErr := os.Stat(r.path)
	if err != nil || namedErr != nil || os.SameFile(current, named) {
		return nil
	}
	next, _ := os.Open(r.path) // if it has just gone, the next call looks again
	return next
}
