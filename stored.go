package sandbox

import (
	"context"
	"crypto/sha256"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

// stored is a sandbox's part in the snapshot store, beside its mounts.
type stored struct {
	base catalog.Checkout
	// isBasePrivate is like mount.isPrivate.
	isBasePrivate bool
	memory        *workingCopy
	// parent is the snapshot that the next one grows from.
	parent string
	// saved holds the trees that the name last got from this sandbox.
	saved    []objects.Ref
	hasSaved bool
	// savesPeriodically says that there is a save at each [Config.VolumeInterval].
	savesPeriodically bool
	// clean holds the lower trees, with secrets, in which none of those was found.
	clean map[[sha256.Size]byte]bool

	// lender, if set, is a pool's namespace, which has the trees of the base and the first lentMounts.
	lender     *namespace
	lentMounts int
	borrowed   []catalog.Checkout

	// changes reads the layers: from the guest or, once it hasEnded, from what it left.
	changes                 func(context.Context, map[int]provider.TreeWriter) error
	hasEnded, hasLostMemory bool
	// lostRoot, if set, is why what the engine left has no layer 0.
	lostRoot error
	// hasRestarted says that the host has, since the guest ran.
	hasRestarted bool
	// fingerprints take the place of box.late in a process that never had the values.
	fingerprints catalog.Fingerprints
	journaled    journaled
	lastSaves    map[*nameLock]lastSave
	// reasonToKeepRemains, if set, tells of files that the last save left out and the engine still has.
	reasonToKeepRemains error
	// isSaved says that the end loses nothing more than shortfall tells of.
	isSaved   bool
	shortfall error
	// saveErr is why the last save before the end failed.
	saveErr error

	keeping
	deadlines commandDeadlines
}
