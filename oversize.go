package sandbox

import (
	"context"
	"errors"
	"path"

	"github.com/sandbox/sandbox/internal/merkle"
	"github.com/sandbox/sandbox/provider"
)

func isTooLarge(err error) bool {
	_, ok := errors.AsType[*merkle.TooLargeError](err)
	return ok
}

// A layerError says which layer's changes could not be laid over its lower tree.
type layerError struct {
	error
	layer int
}

func (e layerError) Unwrap() error { return e.error }

// omitLargest follows a save that failed with cause. If a layer was too large for a snapshot, it adds
// that layer's largest changed files to omit, so that the others fit. It reports whether it added any.
func (b *box) omitLargest(ctx context.Context, level Persistence, omit omissions, cause error) bool {
	tooLarge, ok := errors.AsType[*merkle.TooLargeError](cause)
	if !ok {
		return false
	}
	before := len(omit)
	for n := range 1 + len(b.mounts) {
		if b.ownerOf(n) == nil || n == 0 && level < Filesystem {
			continue
		}
		dir := "/"
		if n > 0 {
			dir = b.mounts[n-1].Path
		}
		census := new(merkle.Census)
		if b.changes(ctx, map[int]provider.TreeWriter{n: omit.filter(dir, census)}) != nil {
			continue
		}
		excess := census.Size - tooLarge.Limit
		if failed, ok := errors.AsType[layerError](cause); ok && failed.layer == n {
			excess = max(excess, tooLarge.Excess) // which counts the lower tree too
		}
		for _, name := range census.Largest(excess) {
			omit[path.Join(dir, name)] = tooLarge
		}
	}
	return len(omit) > before
}
