package provider

import (
	"errors"
	"syscall"
)

// Engines wrap these errors, and those of io/fs, so that a caller can tell
// causes apart in the same way on all of them.
var (
	ErrImageNotFound   = errors.New("image not found")
	ErrBadImage        = errors.New("bad image")
	ErrCommandNotFound = errors.New("command not found")
	ErrNotExecutable   = errors.New("not executable")
	ErrUnknownUser     = errors.New("unknown user")
	ErrNoProcess       = errors.New("no such process")
	ErrInputClosed     = errors.New("standard input is closed")
	ErrLimit           = errors.New("limit exceeded")
	ErrOutOfMemory     = errors.New("out of memory")
	ErrDead            = errors.New("sandbox died")
	ErrIncompatible    = errors.New("the snapshot does not fit")
	ErrNothingLeft     = errors.New("the engine left no files")

	ErrNoSpace error = syscall.ENOSPC
)

// An Obstacle is why an engine cannot do something on this host. As an error
// it matches [errors.ErrUnsupported].
type Obstacle struct {
	Reason string `json:"reason"`
	// Remedy says what the user can do about it, if anything.
	Remedy string `json:"remedy,omitzero"`
}

func (o *Obstacle) Error() string {
	if o.Remedy == "" {
		return o.Reason
	}
	return o.Reason + "; " + o.Remedy
}

func (o *Obstacle) Unwrap() error { return errors.ErrUnsupported }
