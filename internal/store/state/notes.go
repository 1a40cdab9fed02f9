package state

import (
	"encoding/json"
	"errors"
	"io/fs"
	"iter"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Note is a file of JSON in a lease's directory, which other processes may read.
type Note[T any] string

// Path is where a lease has it.
func (n Note[T]) Path(l *Lease) string { return filepath.Join(l.dir, string(n)) }

// Write replaces it in one step. It need not outlast a power cut.
func (n Note[T]) Write(l *Lease, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return hostfs.WriteFile(n.Path(l), data)
}

// WriteDurably is like Write, and outlasts a power cut.
func (n Note[T]) WriteDurably(l *Lease, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return hostfs.WriteDurably(n.Path(l), data)
}

// Exists reports whether the lease has the file, whole or damaged.
func (n Note[T]) Exists(l *Lease) bool {
	_, err := os.Lstat(n.Path(l))
	return !errors.Is(err, fs.ErrNotExist)
}

// Read takes one that a power cut has damaged for absent.
func (n Note[T]) Read(l *Lease) (value T, found bool) {
	data, err := os.ReadFile(n.Path(l))
	found = err == nil && json.Unmarshal(data, &value) == nil
	return value, found
}

// Remove succeeds if it is absent.
func (n Note[T]) Remove(l *Lease) error {
	if err := os.Remove(n.Path(l)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// RemoveDurably is like Remove, and outlasts a power cut.
func (n Note[T]) RemoveDurably(l *Lease) error {
	if !n.Exists(l) {
		return nil
	}
	if err := n.Remove(l); err != nil {
		return err
	}
	return hostfs.SyncDir(l.dir)
}

// All yields the note of each lease that has one, and whether its owner lives.
func (n Note[T]) All(d *Dir) iter.Seq2[T, bool] {
	return func(yield func(T, bool) bool) {
		for id, value := range n.Each(d) {
			if !yield(value, d.isOwned(id)) {
				return
			}
		}
	}
}

// Each yields the id and the note of each lease that has one.
func (n Note[T]) Each(d *Dir) iter.Seq2[string, T] {
	return func(yield func(string, T) bool) {
		entries, _ := os.ReadDir(d.leases()) // then there are none
		for _, entry := range entries {
			value, found := n.Read(&Lease{dir: d.DirOf(entry.Name())})
			if found && !yield(entry.Name(), value) {
				return
			}
		}
	}
}

// IsIn reports whether the lease with an id has the note.
func (n Note[T]) IsIn(d *Dir, id string) bool {
	_, found := n.Read(&Lease{dir: filepath.Join(d.leases(), id)})
	return found
}
