package jailfs

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"regexp"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// oldHiddenSuffix names the file that a layer from before there were journals has in their place: a list of
// hidden names, each ended by a NUL.
const oldHiddenSuffix = ".hidden"

// oldDraftName matches an unfinished copy-up in such a layer.
var oldDraftName = regexp.MustCompile(`^\.copy-[0-9a-f]{24}$`)

// ReadRemains is [FS.Changes] for the upper directory of a layer that is no longer open. The directory that
// holds upper may have been moved.
func ReadRemains(ctx context.Context, upper string, w provider.TreeWriter) error {
	m, err := openLayer("", upper, "")
	if err != nil {
		return err
	}
	defer m.close()
	err = m.journal.replay(func(kind byte, text string) {
		switch kind {
		case hiddenRecord:
			m.hidden[text] = true
		case damagedRecord:
			m.damaged[text] = true
		}
	})
	if err != nil {
		return err
	}
	list, err := os.ReadFile(upper + oldHiddenSuffix)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for {
		name, rest, whole := bytes.Cut(list, []byte{0})
		if !whole {
			break
		}
		list = rest
		if len(name) > 0 { // a power cut can leave zeros
			m.hidden[string(name)] = true
		}
	}
	return m.writeChanges(ctx, tree.Rewrite(w, func(e *provider.Entry) bool {
		return !oldDraftName.MatchString(path.Base(e.Path))
	}))
}
