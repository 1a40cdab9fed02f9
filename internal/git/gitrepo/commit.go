package gitrepo

import (
	"context"
	"encoding/hex"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/provider"
)

const (
	maxCommit    = 1 << 20
	maxTreeDepth = 256
	// maxOpenTrees bounds the bytes of the trees that Diff holds at once: those above the path that it has reached.
	maxOpenTrees = 64 << 20
)

// A Commit is what a patch needs of one. Its ids hold a hash's bytes.
type Commit struct {
	ID, Tree string
	// Parent is the first parent, or "".
	Parent        string
	Author, Email string
	Time          time.Time
	Message       string
}

var authorLine = regexp.MustCompile(`^([^<>]*?) ?<([^<>]*)> (\d{1,11}) ([+-]\d{4})$`)

// ParseID returns the bytes of an id in hexadecimal, or "" if text is no id.
func (f Format) ParseID(text string) string {
	id, err := hex.DecodeString(strings.TrimSpace(text))
	if err != nil || len(id) != f.size() {
		return ""
	}
	return string(id)
}

// Commit reads a commit.
func (o *Objects) Commit(ctx context.Context, id string) (Commit, error) {
	c := Commit{ID: id, Author: userName, Email: userEmail, Time: time.Unix(0, 0).UTC()}
	text, err := o.Read(ctx, "commit", id)
	if err != nil {
		return c, err
	}
	if len(text) > maxCommit {
		return c, fmt.Errorf("%w: commit %.6x has a message of more than %d MiB", provider.ErrLimit, id, maxCommit>>20)
	}
	headers, message, _ := strings.Cut(string(text), "\n\n")
	c.Message = strings.Clone(message) // so that long headers do not stay in memory with it
	for line := range strings.SplitSeq(headers, "\n") {
		switch name, value, _ := strings.Cut(line, " "); {
		case name == "tree" && c.Tree == "":
			c.Tree = o.format.ParseID(value)
		case name == "parent" && c.Parent == "":
			c.Parent = o.format.ParseID(value)
		case name == "author":
			c.setAuthor(strings.Clone(value))
		}
	}
	if c.Tree == "" {
		return c, fmt.Errorf("git's commit %.6x: %w", id, errDamaged)
	}
	return c, nil
}

// setAuthor leaves c as it is if line is malformed, as the lines of some old commits are.
func (c *Commit) setAuthor(line string) {
	parts := authorLine.FindStringSubmatch(line)
	if parts == nil {
		return
	}
	seconds, _ := strconv.ParseInt(parts[3], 10, 64) // it has only digits
	zone, _ := time.Parse("-0700", parts[4])         // an impossible zone gives UTC
	c.Author, c.Email, c.Time = parts[1], parts[2], time.Unix(seconds, 0).In(zone.Location())
}

// A Blob is a file, a link or a submodule in a tree. The zero value is nothing.
type Blob struct {
	Mode Mode
	ID   string
}

// Diff calls report for each file that differs between two trees, of which "" is the empty one. It visits at most
// *names entries, and counts that down.
func (o *Objects) Diff(ctx context.Context, old, current string, names *int, report func(string, Blob, Blob)) error {
	d := treeDiff{objects: o, names: names, report: report}
	return d.entry(ctx, ".", 0, Blob{directory, old}, Blob{directory, current})
}

type treeDiff struct {
	objects *Objects
	names   *int
	report  func(path string, old, current Blob)
	// open counts towards maxOpenTrees. Each call of entry has its own copy, which its children start from.
	open int
}

var errLargeTrees = fmt.Errorf("%w: git's trees have too many files, or are too deep", provider.ErrLimit)

func (d treeDiff) entry(ctx context.Context, name string, depth int, old, current Blob) error {
	if old == current {
		return nil
	}
	*d.names -= 1 + len(name)/256
	if *d.names < 0 || depth > maxTreeDepth {
		return errLargeTrees
	}
	before, err := d.children(ctx, &old)
	if err != nil {
		return err
	}
	after, err := d.children(ctx, &current)
	if err != nil {
		return err
	}
	if old != current {
		d.report(name, old, current)
	}
	either := maps.Clone(before)
	maps.Copy(either, after)
	for _, child := range slices.Sorted(maps.Keys(either)) {
		if before[child] == after[child] { // which counts for nothing, so its path must not be built
			continue
		}
		if err := d.entry(ctx, path.Join(name, child), depth+1, before[child], after[child]); err != nil {
			return err
		}
	}
	return nil
}

// children returns the entries of a tree by name, and then clears b. Anything else has none, and stays.
func (d *treeDiff) children(ctx context.Context, b *Blob) (map[string]Blob, error) {
	children := map[string]Blob{}
	if b.Mode != directory {
		return children, nil
	}
	id := b.ID
	*b = Blob{}
	if id == "" {
		return children, nil
	}
	text, err := d.objects.Read(ctx, "tree", id)
	if err != nil {
		return nil, err
	}
	d.open += len(text)
	if d.open > maxOpenTrees {
		return nil, errLargeTrees
	}
	for c := (cursor{rest: string(text)}); c.rest != ""; {
		modeText, name, _ := strings.Cut(c.take(strings.IndexByte(c.rest, 0)), " ")
		c.take(1)
		mode, modeErr := strconv.ParseUint(modeText, 8, 32)
		children[name] = Blob{canonicalMode(Mode(mode)), c.take(len(id))}
		isPlainName := name != "" && name != "." && name != ".." && !strings.Contains(name, "/")
		if c.short || modeErr != nil || !isPlainName || len(children) > maxTreeEntries {
			return nil, fmt.Errorf("git's tree %.6x: %w", id, errDamaged)
		}
	}
	return children, nil
}

const maxTreeEntries = 1_000_000

// canonicalMode reads a mode as git does. Old repositories have others, such as 0o100664.
func canonicalMode(mode Mode) Mode {
	switch kind := mode &^ 0o7777; {
	case kind == Link, kind == directory:
		return kind
	case kind != Regular&^0o7777:
		return Submodule
	case mode&0o100 != 0:
		return Executable
	}
	return Regular
}
