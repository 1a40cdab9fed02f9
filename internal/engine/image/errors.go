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

func bad(format string, args ...any) error {
	return fmt.Errorf("%w: %w", provider.ErrBadImage, fmt.Errorf(format, args...))
}

// An excess says which limit an image is past. It is safe to print.
type excess string

func (e excess) Error() string { return string(e) }
func (excess) Unwrap() error   { return provider.ErrLimit }

func exceeds(format string, args ...any) error { return excess(fmt.Sprintf(format, args...)) }

func tooLarge(format string, args ...any) error { return bad("%w", exceeds(format, args...)) }

var errImageSize = exceeds("the image unpacks to more than %d GiB", maxImageSize>>30)

// An allowance is how many more bytes may come out of an image's decompressors.
type allowance struct {
	r    io.Reader
	left int64
}

func (a *allowance) Read(p []byte) (int, error) {
	n, err := a.r.Read(p)
	if a.left -= int64(n); a.left < 0 {
		return 0, errImageSize
	}
	return n, err
}

// blame explains a failure to unpack a part of an image.
func (c library) blame(ctx context.Context, err error, part, remedy string) error {
	if fault := c.hostFault(ctx, err); fault != nil {
		return fault
	}
	if limit, ok := errors.AsType[excess](err); ok {
		return bad("%s: %w", part, limit)
	}
	return bad("%s: %s; %s", part, printable.Line(err.Error()), remedy)
}

// hostFault returns nil unless err is the doing of this machine or the caller, and not the image's.
func (c library) hostFault(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	switch errno, _ := errors.AsType[syscall.Errno](err); errno {
	case syscall.ENOSPC, syscall.EDQUOT:
		return fmt.Errorf("%w in %s", provider.ErrNoSpace, c.dir)
	case syscall.EIO, syscall.EROFS, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM:
		return fmt.Errorf("store it in %s: %w", c.dir, errno)
	default:
		return nil
	}
}
