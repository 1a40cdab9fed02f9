package jailfs

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"github.com/sandbox/sandbox/internal/tree"
	"github.com/sandbox/sandbox/provider"
)

// hiddenSuffix makes, of a layer's upper directory, the name of a file that lists
// what it hides. Each name there ends with a NUL.
const hiddenSuffix = ".hidden"

// draftName is that of a copy-up until it is whole, so that a crash leaves no part of
// a file for the file. No guest can guess it.
func (m *mount) draftName() string {
	return fmt.Sprintf(".copy-%.12x", sha256.Sum256([]byte(m.Name())))
}

// hide writes the name down too, for a process that finds the layer after this one has died.
func (m *mount) hide(rel string) error {
	if m.below(rel) == nil {
		return nil
	}
	m.hidden[rel] = true
	list, err := os.OpenFile(m.Name()+hiddenSuffix, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = list.WriteString(rel + "\x00")
	return errors.Join(err, list.Close())
}

// ReadRemains is [FS.Changes] for the upper directory of a layer that is no longer open.
func ReadRemains(ctx context.Context, upper string, w provider.TreeWriter) error {
	m, err := openLayer("", upper, "")
	if err != nil {
		return err
	}
	defer m.close()
	list, err := os.ReadFile(upper + hiddenSuffix)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for name, rest, whole := bytes.Cut(list, []byte{0}); whole; name, rest, whole = bytes.Cut(rest, []byte{0}) {
		m.hidden[string(name)] = true
	}
	draft := m.draftName()
	return m.writeChanges(ctx, tree.Rewrite(w, func(e *provider.Entry) bool { return path.Base(e.Path) != draft }))
}
