//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// badImage returns a [provider.ErrBadImage] with a formatted reason.
func badImage(format string, args ...any) error {
	return fmt.Errorf("%w: %w", provider.ErrBadImage, fmt.Errorf(format, args...))
}

// A limitError is a [provider.ErrLimit] that says which limit an image is past. It is safe to print.
type limitError string

func (e limitError) Error() string { return string(e) }
func (limitError) Unwrap() error   { return provider.ErrLimit }

// exceeds returns a limitError with a formatted text.
func exceeds(format string, args ...any) error { return limitError(fmt.Sprintf(format, args...)) }

// tooLarge returns an error that is both a [provider.ErrBadImage] and a [provider.ErrLimit].
func tooLarge(format string, args ...any) error { return badImage("%w", exceeds(format, args...)) }

var errImageSize = exceeds("the image unpacks to more than %d GiB", maxImageSize>>30)

// A sizeLimiter reads from r, and fails once more than left bytes have come out of an image's decompressors.
type sizeLimiter struct {
	r    io.Reader
	left int64
}

func (a *sizeLimiter) Read(p []byte) (int, error) {
	n, err := a.r.Read(p)
	a.left -= int64(n)
	if a.left < 0 {
		return 0, errImageSize
	}
	return n, err
}

// explainUnpackError turns a failure to unpack a part of an image into an error for the user. remedy is added if the
// image is damaged.
func (c imageCache) explainUnpackError(ctx context.Context, err error, part, remedy string) error {
	if hostErr := c.hostError(ctx, err); hostErr != nil {
		return hostErr
	}
	if limit, ok := errors.AsType[limitError](err); ok {
		return badImage("%s: %w", part, limit)
	}
	return badImage("%s: %s; %s", part, printable.Line(err.Error()), remedy)
}

// hostError returns an error for the user if this machine or the caller caused err. It returns nil if the image may
// have.
func (c imageCache) hostError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	switch errno, _ := errors.AsType[syscall.Errno](err); errno {
	case syscall.ENOSPC, syscall.EDQUOT:
		return fmt.Errorf("%w in %s", provider.ErrNoSpace, c.dir)
	case syscall.EIO, syscall.EROFS, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM:
		return fmt.Errorf("store the image in %s: %w", c.dir, errno)
	default:
		return nil
	}
}
