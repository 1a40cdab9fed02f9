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
	hasCR  bool
	// secret is the name of a secret that the file holds, or nil.
	secret *string
}

// size returns the length of the contents, or of a link's target.
func (s side) size() int64 { return s.node.Size() + int64(len(s.node.Target)) }

// mode returns the mode that [File] reports for s.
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

// read fills s.digest in one pass over the contents.
func (s *side) read(ctx context.Context, forest merkle.Forest, format gitrepo.Format, scanner *catalog.Scanner) error {
	if !s.exists() {
		return nil
	}
	scanner.Findings = nil
	scan := scanner.Over(".", nil)
	sum := sha256.New()
	blob := format.New()
	blob.Write(gitrepo.Header("blob", s.size()))
	if err := scan.Entry(provider.Entry{Path: s.path}); err != nil {
		return err
	}
	s.binary = s.size() > maxText
	err := s.copy(ctx, forest, io.MultiWriter(sum, blob, writerFunc(func(p []byte) error {
		s.binary = s.binary || bytes.IndexByte(p, 0) >= 0
		s.hasCR = s.hasCR || bytes.IndexByte(p, '\r') >= 0
		return scan.Data(p)
	})))
	s.sum = [sha256.Size]byte(sum.Sum(nil))
	s.blobID = blob.Sum(nil)
	if len(scanner.Findings) > 0 {
		s.secret = &scanner.Findings[0].Secret
	}
	return err
}

// describe reads the files that may have changed, drops those that have not, and completes the rest.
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
	// Equal contents can be stored in different extents, so differ may have listed unchanged files.
	c.list = slices.DeleteFunc(c.list, func(ch *change) bool {
		return ch.fixedRefusal == nil && ch.old.mode() == ch.current.mode() && ch.old.sum == ch.current.sum
	})
	if err := c.findRenames(ctx, forest); err != nil {
		return err
	}
	for _, ch := range c.list {
		c.complete(ch, scanner)
	}
	return nil
}

// complete fills ch.File from the two sides, and refuses a file that holds a secret.
func (c *Changes) complete(ch *change, scanner *catalog.Scanner) {
	old, current := ch.old, ch.current
	ch.Path = scanner.Mask(cmp.Or(current.path, old.path))
	ch.OldMode, ch.Mode = old.mode(), current.mode()
	ch.Size = current.size()
	switch {
	case !old.exists():
		ch.Op = Added
	case !current.exists():
		ch.Op = Removed
	case old.path == current.path:
		ch.Op = Modified
	default:
		ch.Op = Renamed
		ch.OldPath = scanner.Mask(old.path)
	}
	for _, s := range []side{old, current} {
		ch.NeedsApproval = ch.NeedsApproval || s.exists() && (isTooLong(s.path) || c.rules.autorun.covers(s.path))
	}
	if current.secret != nil {
		ch.fixedRefusal = refuse(fmt.Sprintf("the file holds the secret %.64q", *current.secret))
	} else if current.blobID != nil { // the hash of a short secret would give it away
		ch.SHA256 = hex.EncodeToString(current.sum[:])
	}
	if old.secret != nil {
		ch.patchRefusal = refuse(fmt.Sprintf("a patch would show the secret %.64q, which the file held before", *old.secret))
	}
	ch.Refused = ch.fixedRefusal
}
