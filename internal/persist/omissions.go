package persist

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// omissions holds the guest's paths that a save is to leave out, each with the cause.
type omissions map[string]error

// cover reports whether a path is one of them, or lies under one.
func (o omissions) cover(name string) bool {
	for ; len(o) > 0 && name != path.Dir(name); name = path.Dir(name) {
		if o[name] != nil {
			return true
		}
	}
	return false
}

var errLinkToOmitted = fmt.Errorf("%w: the path is a hard link to a file that is left out", provider.ErrLimit)

// filter returns a writer for the guest's directory at dir that passes on all other paths.
func (o omissions) filter(dir string, w provider.TreeWriter) provider.TreeWriter {
	if len(o) == 0 {
		return w
	}
	return tree.Rewrite(w, func(e *provider.Entry) bool {
		if e.SameAs != "" && o.cover(path.Join(dir, e.SameAs)) {
			e.Omitted = errLinkToOmitted
		}
		return !o.cover(path.Join(dir, e.Path))
	})
}

// addSecrets adds the paths that err refused a save for, and reports whether any is new.
func (o omissions) addSecrets(err error) bool {
	refusal, ok := errors.AsType[*secretError](err)
	if !ok {
		return false
	}
	before := len(o)
	for _, name := range refusal.paths {
		o[name] = errs.ErrSecret
	}
	return len(o) > before
}

// isTooLarge reports whether err is about the size of a whole tree, which leaving out some paths may cure.
func isTooLarge(err error) bool {
	_, ok := errors.AsType[*merkle.TooLargeError](err)
	return ok || errors.Is(err, merkle.ErrTooManyNames)
}

// A layerError says which layer's changes could not be laid over its lower tree.
type layerError struct {
	error
	layer int
}

func (e layerError) Unwrap() error { return e.error }

// omitLargest follows a save that failed with cause. If a layer was too large for a snapshot, it adds that layer's
// largest changed files to omit, or else its most crowded directory, so that the rest may fit. It reports whether
// it added any.
func (s *saver) omitLargest(ctx context.Context, level provider.Persistence, omit omissions, cause error) bool {
	if !isTooLarge(cause) {
		return false
	}
	tooLarge, isOfBytes := errors.AsType[*merkle.TooLargeError](cause)
	before := len(omit)
	var crowded string
	var crowdedWeight int64
	for n := range 1 + len(s.mounts) {
		if s.nameOf(n) == nil || n == 0 && level < provider.Filesystem {
			continue
		}
		dir, _ := s.layer(n)
		census := new(merkle.Census)
		if s.changes(ctx, map[int]provider.TreeWriter{n: omit.filter(dir, census)}) != nil {
			continue
		}
		if isOfBytes {
			excess := census.Size - tooLarge.Limit
			if failed, ok := errors.AsType[layerError](cause); ok && failed.layer == n {
				excess = max(excess, tooLarge.Excess) // which counts the lower tree too
			}
			if excess <= 0 {
				continue
			}
			for _, name := range census.Largest(excess) {
				omit[path.Join(dir, name)] = tooLarge
			}
		}
		if name, weight := census.MostCrowded(); weight > crowdedWeight {
			crowded, crowdedWeight = path.Join(dir, name), weight
		}
	}
	if len(omit) == before && crowded != "" {
		omit[crowded] = merkle.ErrTooManyNames
	}
	return len(omit) > before
}

// maxNamedPaths bounds how many of the paths that were left out of one layer are named.
const maxNamedPaths = 100

// leftOut is what a save lacks of one layer.
type leftOut struct {
	named []omission
	// more counts the paths beyond those.
	more int
	// isRetrievable says that a user could still copy some of them out of the engine's files.
	isRetrievable bool
}

type omission struct {
	path  string
	cause error
}

func (l *leftOut) add(name string, cause error) {
	if len(l.named) < maxNamedPaths {
		l.named = append(l.named, omission{name, cause})
	} else {
		l.more++
	}
	// A copy would leave these out too.
	isHopeless := errors.Is(cause, errs.ErrSecret) || errors.Is(cause, provider.ErrLimit) && !isTooLarge(cause)
	l.isRetrievable = l.isRetrievable || !isHopeless
}

// resetLeftOut forgets what an earlier attempt left out of layer n, and notes what r.omit leaves out of it.
func (r *saveTx) resetLeftOut(n int) *leftOut {
	left := new(leftOut)
	for _, name := range slices.Sorted(maps.Keys(r.omit)) {
		if r.layerOf(name) == n {
			left.add(name, r.omit[name])
		}
	}
	r.leftOut[n] = left
	return left
}

// keepSavedVersions gives the paths that were left out of a volume's tree what the volume's last
// save has there, which may be newer than its lower tree. If that fails, the tree stays as it is.
func (r *saveTx) keepSavedVersions(n int, current objects.Ref) objects.Ref {
	left := r.leftOut[n]
	if n == 0 || left == nil || len(left.named) == 0 || r.mounts[n-1].volume == nil {
		return current
	}
	patched, err := r.copyFromLastSave(r.mounts[n-1], left.named, current)
	if err != nil {
		return current
	}
	return patched
}

func (r *saveTx) copyFromLastSave(m *mount, paths []omission, into objects.Ref) (objects.Ref, error) {
	last, err := r.lastSaveOf(m.volume)
	if err != nil {
		return into, err
	}
	saved, err := r.tx.Top(last.Root)
	if err != nil {
		return into, err
	}
	top, err := r.tx.Top(into)
	if err != nil {
		return into, err
	}
	for _, o := range paths {
		name := strings.TrimPrefix(o.path, m.Path+"/")
		node, found, _ := r.tx.Lookup(saved, name) // after an error it is not found
		if !found || errors.Is(o.cause, errs.ErrSecret) {
			continue
		}
		if top, err = r.tx.Replace(top, name, &node); err != nil {
			return into, err
		}
	}
	return r.tx.PutTree(top)
}

// lastSaveOf loads the snapshot at a name's head.
func (r *saveTx) lastSaveOf(name *heldName) (catalog.Snapshot, error) {
	head, err := name.Head()
	if err != nil {
		return catalog.Snapshot{}, err
	}
	return r.tx.Load(head.Snapshot)
}
