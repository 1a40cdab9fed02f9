package catalog

import (
	"context"
	"encoding/json"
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

// The kinds of thing that have names.
const (
	Sandbox = "sandbox"
	Volume  = "volume"
)

// A Head is a name's last save, which is never collected.
type Head struct {
	// Version covers the settings too.
	Version  int             `json:"version"`
	Kind     string          `json:"kind"`
	Name     string          `json:"name"`
	Snapshot string          `json:"snapshot"`
	Settings json.RawMessage `json:"settings,omitempty"`
	// Follows is the last of the remote store's heads that this machine saw, and IsShared says that this is still that one.
	Follows  string `json:"follows,omitzero"`
	IsShared bool   `json:"shared,omitzero"`
	// Losses says, in sentences for the name's next user, what the save lacks of what was last written.
	Losses []string `json:"losses,omitempty"`
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

// CheckName refuses what could not name a sandbox, a volume or a namespace.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%.80q is not a name: use up to 64 letters, digits, '.', '_' and '-', and start with a letter or digit", name)
	}
	return nil
}

// FileName keeps names apart on a filesystem that ignores case, or a last dot.
func FileName(kind, name string) string {
	var escaped strings.Builder
	for _, letter := range name {
		if 'A' <= letter && letter <= 'Z' || letter == '.' {
			escaped.WriteByte('!')
		}
		escaped.WriteRune(letter)
	}
	return kind + "-" + strings.ReplaceAll(strings.ToLower(escaped.String()), "!.", "!_")
}

// ParseFileName undoes FileName.
func ParseFileName(file string) (kind, name string) {
	kind, escaped, _ := strings.Cut(file, "-")
	parts := strings.Split(strings.ReplaceAll(escaped, "!_", "."), "!")
	for i, part := range parts {
		if i > 0 && part != "" {
			parts[i] = strings.ToUpper(part[:1]) + part[1:]
		}
	}
	return kind, strings.Join(parts, "")
}

// A Claim is the sole right to a name. It ends with its process.
type Claim struct {
	Kind, Name string
	path       string
	lock       *flock.Flock
	// These are nil unless the name is shared.
	lease        *lease
	stopRenewing func()
	// TookOver says that another machine had the shared name, and let its lease expire.
	TookOver bool

	// writers holds the marks that SetWriter has set, the last of which is in the file. There are two during a rollback.
	writersMu sync.Mutex
	writers   []writerMark
}

type writerMark struct {
	id   string
	text []byte
}

// Take claims a name, whether or not anything has it yet.
func (c *Catalog) Take(kind, name string) (*Claim, error) {
	if err := errors.Join(CheckName(name), c.Claim()); err != nil {
		return nil, err
	}
	path := filepath.Join(c.dir, headsDir, FileName(kind, name))
	for range 3 { // its last holder may be just removing the file
		if lock, err := hostfs.TryLock(path + lockSuffix); lock != nil || err != nil {
			return &Claim{Kind: kind, Name: name, path: path + manifestSuffix, lock: lock}, err
		}
	}
	return nil, fmt.Errorf("%s %q is %w", kind, name, ErrInUse)
}

// Release ends the claim.
func (c *Claim) Release() {
	c.letGo()
	hostfs.RemoveLock(c.lock)
}

// writerSuffix is that of a file which names the sandbox that may hold changes newer
// than the head, and then the trees that those are changes to.
const writerSuffix = ".writer"

func (c *Claim) writerPath() string { return strings.TrimSuffix(c.path, manifestSuffix) + writerSuffix }

func readWriter(path string) (id string, trees []string) {
	text, _ := os.ReadFile(path) // then there is none
	id, rest, _ := strings.Cut(string(text), "\n")
	return id, strings.Fields(rest)
}

// SetWriter names the sandbox that has the claim. If that is still so for the next
// holder, the sandbox's owner died. Until then the trees are not collected.
func (c *Claim) SetWriter(id string, trees []objects.Ref) error {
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

func withoutWriter(marks []writerMark, id string) []writerMark {
	return slices.DeleteFunc(marks, func(mark writerMark) bool { return mark.id == id })
}

// ClearWriter undoes SetWriter, unless another sandbox has taken over. It outlasts a power cut,
// since the sandbox's files are deleted next, and what is left of them must never be saved.
func (c *Claim) ClearWriter(id string) error {
	c.writersMu.Lock()
	defer c.writersMu.Unlock()
	c.writers = withoutWriter(c.writers, id)
	if had, _ := readWriter(c.writerPath()); had != id {
		return nil
	}
	if len(c.writers) > 0 { // a rollback has failed, and the sandbox before goes on
		return hostfs.WriteDurably(c.writerPath(), c.writers[len(c.writers)-1].text)
	}
	if err := ignoreAbsent(os.Remove(c.writerPath())); err != nil {
		return err
	}
	return hostfs.SyncDir(filepath.Dir(c.path))
}

// Writer returns what SetWriter last set, or "".
func (c *Catalog) Writer(kind, name string) string {
	id, _ := readWriter(filepath.Join(c.dir, headsDir, FileName(kind, name)+writerSuffix))
	return id
}

func (t *Tx) markWritersTrees(ctx context.Context, marker *merkle.Marker) {
	t.markHeldTrees(ctx, marker)
	entries, _ := os.ReadDir(filepath.Join(t.dir, headsDir)) // Heads has read it
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), writerSuffix) {
			continue
		}
		_, trees := readWriter(filepath.Join(t.dir, headsDir, entry.Name()))
		for _, text := range trees {
			if ref := new(objects.Ref); ref.UnmarshalText([]byte(text)) == nil {
				_ = marker.Mark(ctx, t.Forest, *ref) // one of a pool's may not be in this store
			}
		}
	}
}

// Head returns the name's last save.
func (c *Claim) Head() (Head, error) {
	head, err := readHead(c.path)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%s %q %w", c.Kind, c.Name, ErrNotFound)
	}
	return head, err
}

func readHead(path string) (Head, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Head{}, err
	}
	return parseHead(path, text)
}

func parseHead(what string, text []byte) (head Head, _ error) {
	err := decodeVersioned(what, text, headVersion, &head)
	if err == nil && !IsID(head.Snapshot) {
		err = objects.Corrupt("%s is malformed", what)
	}
	return head, err
}

// Heads lists every name.
func (t *Tx) Heads() (heads []Head, _ error) {
	entries, err := os.ReadDir(filepath.Join(t.dir, headsDir))
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), manifestSuffix) {
			head, readErr := readHead(filepath.Join(t.dir, headsDir, entry.Name()))
			if err = errors.Join(err, ignoreAbsent(readErr)); readErr == nil {
				heads = append(heads, head)
			}
		}
	}
	return heads, err
}

// Advance points a name at a snapshot that was made for it, and deletes the one before.
func (t *Tx) Advance(ctx context.Context, c *Claim, s Snapshot, settings any, losses ...string) error {
	encoded, err := json.Marshal(settings)
	if err != nil {
		return err
	}
	old, err := c.Head() // there may be none
	if isNewer(err) {
		return err
	}
	head := Head{Version: headVersion, Kind: c.Kind, Name: c.Name, Snapshot: s.ID, Settings: encoded, Follows: old.Follows}
	head.Losses = losses
	if c.lease == nil {
		return t.advanceHere(c, s, head)
	}
	if err = t.advanceShared(ctx, c, s, head); errors.Is(err, ErrNotShared) || errors.Is(err, ErrInUse) {
		_ = t.Delete(s.ID) // or a collection takes it
	}
	return err
}

// Losses returns those of a name's last save.
func (c *Catalog) Losses(kind, name string) []string {
	head, _ := readHead(filepath.Join(c.dir, headsDir, FileName(kind, name)+manifestSuffix)) // then there are none
	return head.Losses
}

// SetLosses replaces the losses of a name's last save, if it has one.
func (t *Tx) SetLosses(ctx context.Context, c *Claim, losses []string) error {
	head, err := c.Head()
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	if err != nil || slices.Equal(head.Losses, losses) {
		return err
	}
	head.Losses = losses
	if c.lease != nil {
		s, err := t.Load(head.Snapshot)
		if err == nil && t.advanceShared(ctx, c, s, head) == nil {
			return nil
		}
		// This machine's next user is told all the same.
	}
	encoded, err := json.Marshal(head)
	if err != nil {
		return err
	}
	return hostfs.WriteDurably(c.path, encoded)
}

func (t *Tx) advanceHere(c *Claim, s Snapshot, head Head) error {
	old, _ := c.Head() // there may be none
	encoded, err := json.Marshal(head)
	if err != nil {
		return err
	}
	t.markLoose(old.Snapshot)
	if err := hostfs.WriteDurably(c.path, encoded); err != nil {
		return err
	}
	// The save stands, and a collection takes what is left.
	if _ = t.Keep(s.ID); old.Snapshot != s.ID {
		_ = t.retire(old, s.Trees())
	}
	return nil
}

// Forget deletes a name, with its last save.
func (t *Tx) Forget(ctx context.Context, c *Claim) error {
	if _, err := c.Head(); isNewer(err) {
		return err
	}
	if c.lease != nil {
		had, err := t.forgetShared(ctx, c)
		if _, local := c.Head(); err != nil || had && errors.Is(local, ErrNotFound) {
			return err
		}
	}
	return t.forgetHere(c)
}

func (t *Tx) forgetHere(c *Claim) error {
	head, err := c.Head()
	if err != nil && !errors.Is(err, objects.ErrCorrupt) {
		return err
	}
	t.markLoose(head.Snapshot)
	if err := errors.Join(ignoreAbsent(os.Remove(c.writerPath())), os.Remove(c.path), hostfs.SyncDir(filepath.Dir(c.path))); err != nil {
		return err
	}
	return t.retire(head, nil)
}

func (t *Tx) retire(old Head, keep []objects.Ref) error {
	if _, pinned := t.Standing(old.Snapshot); pinned || !IsID(old.Snapshot) {
		return nil
	}
	s, _ := t.Load(old.Snapshot) // a damaged one is deleted all the same
	err := t.Delete(old.Snapshot)
	if errors.Is(err, ErrNotFound) || isNewer(err) {
		return nil
	}
	for _, ref := range s.Trees() {
		if !slices.Contains(keep, ref) {
			err = errors.Join(err, t.Evict(ref))
		}
	}
	return err
}
