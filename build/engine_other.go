//go:build !linux

package build

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/sandbox/sandbox/internal/engine/imageref"
)

var errNotLinux = fmt.Errorf("%w: images are built only on Linux", errors.ErrUnsupported)

func (*session) importImage(context.Context, imageref.Ref, bool, string) (draftImage, error) {
	return draftImage{}, errNotLinux
}

func (*session) unpack(context.Context, imageref.Ref, bool) (files, error) { return nil, errNotLinux }

func (*session) push(context.Context, imageref.Ref, string) (string, error) { return "", errNotLinux }

func changeStamp(fs.FileInfo) (inode uint64, changed time.Time) { return 0, time.Now() }
