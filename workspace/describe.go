package workspace

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/provider"
)

// maxText bounds a file that a patch shows line by line.
const maxText = 4 << 20

// A digest is what one reading of a file shows.
type digest struct {
	sum    [sha256.Size]byte
	blobID []byte
	binary bool
	// secret is the name of one that it holds.
	secret *string
}

func (s side) size() int64 { return s.node.Size() + int64(len(s.node.Target)) }

func (s side) mode() fs.FileMode {
	switch {
	case !s.exists():
		return 0
	case isFileOrLink(s.node.Mode):
		return plainMode(s.node.Mode)
	}
	return s.node.Mode.Type()
}

// copy writes the contents, or a link's target.
func (s side) copy(ctx context.Context, forest merkle.Forest, w io.Writer) error {
	if s.isLink() {
		_, err := io.WriteString(w, s.node.Target)
		return err
	}
	return forest.Copy(ctx, w, s.node)
}

type writerFunc func([]byte) error

func (f writerFunc) Write(p []byte) (int, error) { return len(p), f(p) }

func (s *side) read(ctx context.Context, forest merkle.Forest, format gitrepo.Format, scanner *catalog.Scanner) error {
	if !s.exists() {
		return nil
	}
	scanner.Findings = nil
	scan, sum, blob := scanner.Over(".", nil), sha256.New(), format.New()
	blob.Write(gitrepo.Header("blob", s.size()))
	if err := scan.Entry(provider.Entry{Path: s.path}); err != nil {
		return err
	}
	s.binary = s.size() > maxText
	err := s.copy(ctx, forest, io.MultiWriter(sum, blob, writerFunc(func(p []byte) error {
		s.binary = s.binary || bytes.IndexByte(p, 0) >= 0
		return scan.Data(p)
	})))
	if s.sum, s.blobID = [sha256.Size]byte(sum.Sum(nil)), blob.Sum(nil); len(scanner.Findings) > 0 {
		s.secret = &scanner.Findings[0].Secret
	}
	return err
}

// describe reads the files that may have changed, and completes those that have.
func (c *Changes) describe(ctx context.Context, forest merkle.Forest) error {
	scanner := catalog.NewScanner(c.gate.Secrets)
	for _, ch := range c.list {
		if !ch.isReadable() {
			continue
		}
		for _, s := range []*side{&ch.old, &ch.current} {
			if err := s.read(ctx, forest, c.workspace.record.Format, scanner); err != nil {
				return &FileError{scanner.Mask(s.path), err}
			}
		}
	}
	// Equal contents can be stored in different parts.
	c.list = slices.DeleteFunc(c.list, func(ch *change) bool {
		return ch.barred == nil && ch.old.mode() == ch.current.mode() && ch.old.sum == ch.current.sum
	})
	if err := c.findRenames(ctx, forest); err != nil {
		return err
	}
	for _, ch := range c.list {
		c.complete(ch, scanner)
	}
	return nil
}

func (c *Changes) complete(ch *change, scanner *catalog.Scanner) {
	old, current := ch.old, ch.current
	ch.Path, ch.OldMode, ch.Mode, ch.Size = scanner.Mask(cmp.Or(current.path, old.path)), old.mode(), current.mode(), current.size()
	switch {
	case !old.exists():
		ch.Op = Added
	case !current.exists():
		ch.Op = Removed
	case old.path == current.path:
		ch.Op = Modified
	default:
		ch.Op, ch.OldPath = Renamed, scanner.Mask(old.path)
	}
	for _, s := range []side{old, current} {
		ch.NeedsApproval = ch.NeedsApproval || s.exists() && (isTooLong(s.path) || c.rules.autorun.covers(s.path))
	}
	if current.secret != nil {
		ch.barred = refuse(fmt.Sprintf("it holds the secret %.64q", *current.secret))
	} else if current.blobID != nil { // the hash of a short secret would give it away
		ch.SHA256 = hex.EncodeToString(current.sum[:])
	}
	if old.secret != nil {
		ch.barredFromPatch = refuse(fmt.Sprintf("a patch would show the secret %.64q, which it held before", *old.secret))
	}
	ch.Refused = ch.barred
}
