// Package errs holds the sentinel errors that package sandbox exports, so that the packages under it can return them.
package errs

import (
	"errors"
	"fmt"
	"strings"
)

const prefix = "sandbox: "

// Package sandbox documents each of these.
var (
	ErrInvalid     = errors.New(prefix + "invalid")
	ErrOverCeiling = errors.New(prefix + "denied by the ceiling")
	ErrRefused     = errors.New(prefix + "refused")
	ErrNotRecorded = errors.New(prefix + "the log cannot be written")
	ErrNoProvider  = errors.New(prefix + "no provider meets the spec")
	ErrOverBudget  = errors.New(prefix + "over budget")
	ErrDetached    = errors.New(prefix + "detached from the process")
	ErrExists      = errors.New(prefix + "already exists")
	ErrSecret      = errors.New(prefix + "a secret would be stored")
	ErrNotSaved    = errors.New(prefix + "not saved")
	ErrClosed      = errors.New(prefix + "closed")
	ErrStopped     = errors.New(prefix + "stopped by another process")
	ErrExpired     = errors.New(prefix + "timed out")
)

// ErrManagerClosed is the ErrClosed of a call that came after the manager's Close, or that Close cancelled.
var ErrManagerClosed = fmt.Errorf("%w: the manager is closed", ErrClosed)

// Wrap returns an error that matches both kind and cause, and reads "kind: cause" with one prefix.
func Wrap(kind, cause error) error { return &wrapped{kind, cause} }

type wrapped struct{ kind, cause error }

func (w *wrapped) Error() string   { return w.kind.Error() + ": " + Text(w.cause) }
func (w *wrapped) Unwrap() []error { return []error{w.kind, w.cause} }

// Reword returns an error that matches kind, and has another text.
func Reword(kind error, text string) error { return &reworded{kind, text} }

type reworded struct {
	kind error
	text string
}

func (r *reworded) Error() string { return prefix + r.text }
func (r *reworded) Unwrap() error { return r.kind }

// Text returns the message of err without the prefix, for use inside a sentence.
func Text(err error) string { return strings.TrimPrefix(err.Error(), prefix) }

// Invalid returns the ErrInvalid for a subject, such as "spec". It returns nil if cause is nil.
func Invalid(subject string, cause error) error {
	if cause == nil {
		return nil
	}
	return Wrap(fmt.Errorf("%w %s", ErrInvalid, subject), cause)
}

// Invalidf is Invalid with a formatted cause.
func Invalidf(subject, format string, args ...any) error {
	return Invalid(subject, fmt.Errorf(format, args...))
}
