package sandbox

import (
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// Test for these with [errors.Is]. File operations also give the errors of
// io/fs, and what an engine cannot do gives [errors.ErrUnsupported].
var (
	// ErrInvalid is a Config, Spec, Cmd or argument that makes no sense.
	ErrInvalid = errors.New("invalid")
	// ErrOverCeiling is a Spec that asks for more than the [Ceiling] allows.
	ErrOverCeiling = errors.New("denied by the ceiling")
	// ErrRefused is an action that [Config.Decide] did not allow. It wraps that error too.
	ErrRefused = errors.New("refused")
	// ErrNotRecorded is an action that was refused because the log failed, which stops the sandbox.
	ErrNotRecorded = errors.New("its log cannot be written")
	// ErrNoProvider matches a [*RouteError].
	ErrNoProvider = errors.New("no provider meets the spec")
	// ErrOverBudget matches a [*BudgetError].
	ErrOverBudget = errors.New("over budget")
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
	// ErrDetached is what [Process.Wait] returns after [Process.Detach].
	ErrDetached = errors.New("detached from the process")

	// ErrNoSpace is a write past the disk limit.
	ErrNoSpace = provider.ErrNoSpace
	// ErrLimit is a request past one of the library's own bounds.
	ErrLimit = provider.ErrLimit

	// ErrNotFound is a snapshot, a named sandbox or a volume that is not in this namespace.
	ErrNotFound = snapshot.ErrNotFound
	// ErrExists is the creation of a sandbox under a name that has been saved.
	ErrExists = errors.New("exists")
	// ErrInUse is a name or a volume that a running sandbox has.
	ErrInUse = snapshot.ErrInUse
	// ErrIncompatible is a snapshot whose memory or image does not fit. See [Spec.FilesOnly].
	ErrIncompatible = provider.ErrIncompatible
	// ErrSecret is a snapshot that was refused because it holds a secret, or may.
	ErrSecret = errors.New("a secret would be stored")
	// ErrNotSaved is a sandbox that ended without all of its state being saved.
	ErrNotSaved = errors.New("the sandbox was not saved")

	// ErrClosed is the use of a sandbox or manager after Close, Pause or Rollback.
	ErrClosed = errors.New("closed")
	// ErrDead is the use of a sandbox that ended by itself.
	ErrDead = provider.ErrDead
	// ErrOutOfMemory comes with ErrDead when the whole sandbox was killed for it.
	ErrOutOfMemory = provider.ErrOutOfMemory
	// ErrExpired comes with ErrDead when the sandbox met its Lifetime or IdleTimeout.
	ErrExpired = errors.New("it timed out")
)

var (
	errSandboxClosed = fmt.Errorf("the sandbox is %w", ErrClosed)
	errPaused        = fmt.Errorf("the sandbox is %w: it was paused", ErrClosed)
	errRolledBack    = fmt.Errorf("the sandbox is %w: a rollback replaced it", ErrClosed)
	errManagerClosed = fmt.Errorf("the manager is %w", ErrClosed)
)

func invalid(what string, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%w %s: %w", ErrInvalid, what, cause)
}
