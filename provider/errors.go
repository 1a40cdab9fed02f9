package provider

import (
	"errors"
	"syscall"
)

// Engines wrap these errors, and those of io/fs, so that a caller can tell
// causes apart in the same way on all of them. Callers know them by their names in
// package sandbox, so the messages have that package's prefix.
var (
	ErrImageNotFound   = errors.New("sandbox: image not found")
	ErrBadImage        = errors.New("sandbox: bad image")
	ErrCommandNotFound = errors.New("sandbox: command not found")
	ErrNotExecutable   = errors.New("sandbox: not executable")
	ErrUnknownUser     = errors.New("sandbox: unknown user")
	ErrNoProcess       = errors.New("sandbox: no such process")
	ErrInputClosed     = errors.New("sandbox: standard input is closed")
	ErrLimit           = errors.New("sandbox: limit exceeded")
	ErrOutOfMemory     = errors.New("sandbox: out of memory")
	ErrDead            = errors.New("sandbox: died")
	ErrIncompatible    = errors.New("sandbox: the snapshot does not fit")
	ErrNothingLeft     = errors.New("sandbox: the engine left no files")

	// ErrNoSpace is the system's own error, so that a full disk matches it wherever the error came from.
	ErrNoSpace error = syscall.ENOSPC
)

// An Obstacle is why an engine cannot do something on this host. As an error
// it matches [errors.ErrUnsupported].
type Obstacle struct {
	// Reason says what is missing or wrong.
	Reason string `json:"reason"`
	// Remedy says what the user can do about the obstacle, if anything.
	Remedy string `json:"remedy,omitzero"`
}

// Error returns the reason, followed by the remedy if there is one.
func (o *Obstacle) Error() string {
	if o.Remedy == "" {
		return o.Reason
	}
	return o.Reason + "; " + o.Remedy
}

// Unwrap returns [errors.ErrUnsupported].
func (o *Obstacle) Unwrap() error { return errors.ErrUnsupported }
