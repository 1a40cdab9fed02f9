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

// A Note is the name of a file in a lease's directory that holds a T as JSON. Other processes may read the file.
type Note[T any] string

// Path returns the path of the note in the lease l.
func (n Note[T]) Path(l *Lease) string { return filepath.Join(l.dir, string(n)) }

// Write replaces the note atomically. The note need not survive a power cut.
func (n Note[T]) Write(l *Lease, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return hostfs.WriteFile(n.Path(l), data)
}

// WriteDurably is like Write, but the note survives a power cut.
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

// Read returns the note's value. A note that a power cut has damaged counts as absent.
func (n Note[T]) Read(l *Lease) (value T, found bool) {
	data, err := os.ReadFile(n.Path(l))
	found = err == nil && json.Unmarshal(data, &value) == nil
	return value, found
}

// Remove deletes the note. It succeeds if the note is absent.
func (n Note[T]) Remove(l *Lease) error {
	if err := os.Remove(n.Path(l)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// RemoveDurably is like Remove, but the deletion survives a power cut.
func (n Note[T]) RemoveDurably(l *Lease) error {
	if !n.Exists(l) {
		return nil
	}
	if err := n.Remove(l); err != nil {
		return err
	}
	return hostfs.SyncDir(l.dir)
}

// All yields the note of each lease that has one, and whether the lease's owner is alive.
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
		entries, _ := os.ReadDir(d.leases()) // an unreadable directory has no leases
		for _, entry := range entries {
			value, found := n.Read(&Lease{dir: d.DirOf(entry.Name())})
			if found && !yield(entry.Name(), value) {
				return
			}
		}
	}
}

// IsIn reports whether the lease id has the note, undamaged.
func (n Note[T]) IsIn(d *Dir, id string) bool {
	_, found := n.Read(&Lease{dir: filepath.Join(d.leases(), id)})
	return found
}
