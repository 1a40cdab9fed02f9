package tree

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// OtherNames stands, as the last element of an omitted path, for the names in a directory that did not fit.
const OtherNames = "*"

var errTooManyNames = fmt.Errorf("%w: a directory may have %d names", provider.ErrLimit, MaxElements)

// isPartial reports whether the walk goes on after a path that cannot be read.
func (w *Walker) isPartial() bool { return w.Partial || w.Upper }

// omit reports that path is left out because of cause. It returns an error if the walk cannot
// go on: the walker is not partial, or the failure is not specific to that path.
func (w *Walker) omit(ctx context.Context, path string, cause error) error {
	cause = fileops.Cause(cause)
	isShortage := errors.Is(cause, syscall.EMFILE) || errors.Is(cause, syscall.ENFILE) ||
		errors.Is(cause, syscall.ENOMEM)
	if !w.isPartial() || isShortage || w.to.hasFailed || ctx.Err() != nil {
		return At(path, cause)
	}
	return w.to.Entry(provider.Entry{Path: path, Omitted: cause})
}

// writeCrowdedDirEntry writes the entry of a directory that has too many names, and an omission for the excess.
func (w *Walker) writeCrowdedDirEntry(dir provider.Entry) error {
	if err := w.to.Entry(dir); err != nil {
		return err
	}
	return w.to.Entry(provider.Entry{Path: Join(dir.Path, OtherNames), Omitted: errTooManyNames})
}

// A watchedWriter remembers a failure, so that a walker can tell its writer's errors from those of the files it reads.
type watchedWriter struct {
	to        provider.TreeWriter
	hasFailed bool
}

func (w *watchedWriter) watch(err error) error {
	if err != nil {
		w.hasFailed = true
	}
	return err
}

func (w *watchedWriter) Entry(e provider.Entry) error { return w.watch(w.to.Entry(e)) }
func (w *watchedWriter) Data(p []byte) error          { return w.watch(w.to.Data(p)) }
func (w *watchedWriter) Hole(size int64) error        { return w.watch(w.to.Hole(size)) }

// An omission is [provider.Entry.Omitted] in a stream. It is stored by the position of its fields.
type omission struct {
	_            struct{} `cbor:",toarray"`
	Path, Reason string
	IsLimit      bool
}

func omissionOf(e provider.Entry) omission {
	return omission{Path: e.Path, Reason: e.Omitted.Error(), IsLimit: errors.Is(e.Omitted, provider.ErrLimit)}
}

// Error returns the reason, bounded and escaped, since a guest may have chosen it.
func (o omission) Error() string { return printable.Line(fmt.Sprintf("%.200s", o.Reason)) }

// Is makes the omission match [provider.ErrLimit] if its cause did.
func (o omission) Is(target error) bool { return o.IsLimit && target == provider.ErrLimit }
