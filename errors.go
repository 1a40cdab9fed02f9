package sandbox

import (
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// Test for these with [errors.Is]. File operations also give the errors of
// io/fs, and what an engine cannot do gives [errors.ErrUnsupported].
var (
	// ErrInvalid is a Config, Spec, Cmd or argument that makes no sense.
	ErrInvalid = errs.ErrInvalid
	// ErrOverCeiling is a Spec that asks for more than the [Ceiling] allows.
	ErrOverCeiling = errs.ErrOverCeiling
	// ErrRefused is an action that [Config.Decide] did not allow. It wraps that error too.
	ErrRefused = errs.ErrRefused
	// ErrNotRecorded is an action that was refused because the log failed, which stops the sandbox.
	ErrNotRecorded = errs.ErrNotRecorded
	// ErrNoProvider matches a [*RouteError].
	ErrNoProvider = errs.ErrNoProvider
	// ErrOverBudget matches a [*BudgetError].
	ErrOverBudget = errs.ErrOverBudget
	// ErrImageNotFound is an image that is not where its reference says.
	ErrImageNotFound = provider.ErrImageNotFound
	// ErrBadImage is an image that is corrupt, hostile or for another platform.
	ErrBadImage = provider.ErrBadImage

	// ErrCommandNotFound is a program that is not in the guest.
	ErrCommandNotFound = provider.ErrCommandNotFound
	// ErrNotExecutable is a program that is there but cannot be run.
	ErrNotExecutable = provider.ErrNotExecutable
	// ErrUnknownUser is a user or group that the guest does not have.
	ErrUnknownUser = provider.ErrUnknownUser
	// ErrNoProcess is a process that has ended, or never was.
	ErrNoProcess = provider.ErrNoProcess
	// ErrInputClosed is a write to a process that no longer reads.
	ErrInputClosed = provider.ErrInputClosed
	// ErrDetached is what [Process.Wait] returns after [Process.Detach]. With ErrClosed it is the use of a sandbox after
	// [Sandbox.Detach].
	ErrDetached = errs.ErrDetached

	// ErrNoSpace is a write past the disk limit.
	ErrNoSpace = provider.ErrNoSpace
	// ErrLimit is a request past one of the library's own bounds.
	ErrLimit = provider.ErrLimit

	// ErrNotFound is a snapshot, a named sandbox or a volume that is not in this namespace.
	ErrNotFound = snapshot.ErrNotFound
	// ErrExists is the creation of a sandbox under a name that has been saved.
	ErrExists = errs.ErrExists
	// ErrInUse is a name or a volume that a running sandbox has.
	ErrInUse = snapshot.ErrInUse
	// ErrIncompatible is a snapshot whose memory or image does not fit, or a running sandbox that does not.
	// See [Spec.FilesOnly].
	ErrIncompatible = provider.ErrIncompatible
	// ErrSecret is a snapshot that was refused because it holds a secret, or may.
	ErrSecret = errs.ErrSecret
	// ErrNotSaved is a sandbox that ended without all of its state being saved.
	ErrNotSaved = errs.ErrNotSaved

	// ErrClosed is the use of a sandbox or manager after Close, Pause or Rollback.
	ErrClosed = errs.ErrClosed
	// ErrDead is the use of a sandbox that ended by itself.
	ErrDead = provider.ErrDead
	// ErrOutOfMemory comes with ErrDead when the whole sandbox was killed for it.
	ErrOutOfMemory = provider.ErrOutOfMemory
	// ErrExpired comes with ErrDead when the sandbox met its Lifetime or IdleTimeout.
	ErrExpired = errs.ErrExpired
	// ErrStopped comes with ErrDead when another process has called [Manager.Stop].
	ErrStopped = errs.ErrStopped
)

// The causes with which a sandbox ends when its owner ends it.
var (
	errSandboxClosed = fmt.Errorf("%w: the sandbox is closed", ErrClosed)
	errPaused        = fmt.Errorf("%w: the sandbox was paused", ErrClosed)
	errHandedOver    = errs.Wrap(ErrClosed, errs.Reword(ErrDetached, "the sandbox was left running for another owner"))
	errRolledBack    = fmt.Errorf("%w: a rollback replaced the sandbox", ErrClosed)
)

// A BudgetError says what there is too little of. It matches [ErrOverBudget].
type BudgetError struct {
	// Resource is "sandboxes", "memory" or "CPUs", which go by limits and the
	// overcommit, or else "memory in use".
	Resource string
	// These are counts, or bytes.
	Asked, Free, Total float64
}

func newBudgetError(resource string, asked, free, total float64) error {
	return &BudgetError{resource, asked, free, total}
}

func (e *BudgetError) Error() string {
	format := description.FormatCount
	if e.Resource == capacity.Memory || e.Resource == capacity.MemoryInUse {
		format = func(bytes float64) string { return fmt.Sprintf("%.0f MiB", bytes/(1<<20)) }
	}
	const remedy = "close a sandbox, ask for less, or raise Config.Budget"
	return fmt.Sprintf("%v: %s: %s is needed, and %s of %s is free; %s",
		ErrOverBudget, e.Resource, format(e.Asked), format(e.Free), format(e.Total), remedy)
}

func (*BudgetError) Unwrap() error { return ErrOverBudget }

// suggestFilesOnly adds the way out to an error about a snapshot that does not fit.
func suggestFilesOnly(err error) error {
	if errors.Is(err, ErrIncompatible) {
		return fmt.Errorf("%w; to go on regardless, start from its files only", err)
	}
	return err
}
