package sandbox

import (
	"context"
	"errors"
	"path"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/provider"
)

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
func (b *box) omitLargest(ctx context.Context, level Persistence, omit omissions, cause error) bool {
	if !isTooLarge(cause) {
		return false
	}
	tooLarge, isOfBytes := errors.AsType[*merkle.TooLargeError](cause)
	before := len(omit)
	var crowded string
	var crowdedWeight int64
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
