package catalog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A NameLock is one process's sole right to a name. It is a file lock, so it ends with its process.
type NameLock struct {
	Kind, Name string
	// path is the file of the name's head.
	path string
	lock *flock.Flock
	// lease and stopRenewing are nil unless the name is shared.
	lease        *lease
	stopRenewing func()
	// TookOver says that another machine had the shared name, and let its lease expire.
	TookOver bool

	// writersMu guards writers, and the file at writerPath.
	writersMu sync.Mutex
	// writers holds the marks that SetWriter has set. The last is in the file. There are two during a rollback.
	writers []writerMark
}

// A writerMark is the id of a sandbox, with the contents of the writer file that names that sandbox.
type writerMark struct {
	id   string
	text []byte
}

// Take claims a name, whether or not the name has a save yet. It fails with [ErrInUse] if the name is claimed.
func (c *Catalog) Take(kind, name string) (*NameLock, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	if err := c.Init(); err != nil {
		return nil, err
	}
	path := filepath.Join(c.dir, headsDir, FileName(kind, name))
	for range 3 { // the name's last holder may be just removing the lock file
		if lock, err := hostfs.TryLock(path + lockSuffix); lock != nil || err != nil {
			return &NameLock{Kind: kind, Name: name, path: path + manifestSuffix, lock: lock}, err
		}
	}
	return nil, fmt.Errorf("%w: %s %q", ErrInUse, kind, name)
}

// Release ends the claim.
func (c *NameLock) Release() {
	c.stopSharing()
	hostfs.RemoveLock(c.lock)
}

// writerSuffix ends the name of a writer file. Its first line is the id of the sandbox that may have changes newer
// than the head. The other lines are the trees that those changes apply to.
const writerSuffix = ".writer"

func (c *NameLock) writerPath() string {
	return strings.TrimSuffix(c.path, manifestSuffix) + writerSuffix
}

// UnknownWriter stands for the id in a writer file that is damaged. Any sandbox may be that writer.
const UnknownWriter = "unknown"

var writerID = regexp.MustCompile(`^[a-z2-7]{20}$`)

// readWriter parses the writer file at path. The id is empty if there is no such file.
func readWriter(path string) (id string, trees []string) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	id, rest, _ := strings.Cut(string(text), "\n")
	if !writerID.MatchString(id) {
		return UnknownWriter, nil
	}
	return id, strings.Fields(rest)
}

// SetWriter records that the sandbox id is changing the name's files, and protects trees from collection until
// ClearWriter. If the name's next holder still finds the record, the sandbox's owner has died.
func (c *NameLock) SetWriter(id string, trees []objects.Ref) error {
	lines := []string{id}
	for _, ref := range trees {
		lines = append(lines, ref.String())
	}
	mark := writerMark{id, []byte(strings.Join(lines, "\n"))}
	c.writersMu.Lock()
	defer c.writersMu.Unlock()
	if err := hostfs.WriteDurably(c.writerPath(), mark.text); err != nil {
		return err
	}
	c.writers = append(withoutWriter(c.writers, id), mark)
	return nil
}

// AdoptWriter has the claim treat the name's present mark as one that SetWriter has set.
func (c *NameLock) AdoptWriter() {
	id, trees := readWriter(c.writerPath())
	c.writersMu.Lock()
	defer c.writersMu.Unlock()
	c.writers = []writerMark{{id, []byte(strings.Join(append([]string{id}, trees...), "\n"))}}
}

func withoutWriter(marks []writerMark, id string) []writerMark {
	return slices.DeleteFunc(marks, func(mark writerMark) bool { return mark.id == id })
}

// ClearWriter undoes SetWriter, unless another sandbox has become the writer. The change survives a power cut,
// since the sandbox's files are deleted next, and half-deleted files must never be saved.
func (c *NameLock) ClearWriter(id string) error {
	c.writersMu.Lock()
	defer c.writersMu.Unlock()
	c.writers = withoutWriter(c.writers, id)
	if current, _ := readWriter(c.writerPath()); current != id && current != UnknownWriter {
		return nil
	}
	if len(c.writers) > 0 { // a rollback has failed, and the earlier sandbox is the writer again
		return hostfs.WriteDurably(c.writerPath(), c.writers[len(c.writers)-1].text)
	}
	if err := ignoreAbsent(os.Remove(c.writerPath())); err != nil {
		return err
	}
	return hostfs.SyncDir(filepath.Dir(c.path))
}

// Writer returns the id that SetWriter has recorded for a name, [UnknownWriter], or "".
func (c *Catalog) Writer(kind, name string) string {
	id, _ := readWriter(filepath.Join(c.dir, headsDir, FileName(kind, name)+writerSuffix))
	return id
}

// markWritersTrees marks the trees that unsaved changes apply to: those with a hold, and those in writer files.
func (t *Tx) markWritersTrees(ctx context.Context, marker *merkle.Marker) {
	t.markHeldTrees(ctx, marker)
	entries, _ := os.ReadDir(filepath.Join(t.dir, headsDir)) // Heads has just read the directory without an error
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), writerSuffix) {
			continue
		}
		_, trees := readWriter(filepath.Join(t.dir, headsDir, entry.Name()))
		for _, text := range trees {
			if ref := new(objects.Ref); ref.UnmarshalText([]byte(text)) == nil {
				_ = marker.Mark(ctx, t.Forest, *ref) // a pool's tree may be in another store
			}
		}
	}
}
