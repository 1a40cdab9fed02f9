// Package cloud keeps snapshots in a bucket of gocloud.dev/blob: S3, Google Cloud
// Storage, Azure or a directory. Import the driver that you need.
//
//	bucket, err := blob.OpenBucket(ctx, "s3://snapshots?region=eu-west-1")
//	sent, err := store.Push(ctx, id, cloud.Remote(bucket))
//
// Open a directory as "file:///path?no_tmp_dir=true&metadata=skip". Otherwise a write
// fails unless the temporary directory is on the same filesystem, and is not atomic.
package cloud

import (
	"context"
	"fmt"
	"io"
	"io/fs"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/sandbox/sandbox/snapshot"
)

// An object store lists about a thousand names at a time, so these limits stop only a listing that has no end.
const (
	maxNames     = 1 << 16
	maxNameBytes = 1024
)

// Remote returns a bucket as a remote store. The caller still closes the bucket.
func Remote(bucket *blob.Bucket) snapshot.Remote { return remote{bucket} }

// A remote implements [snapshot.Remote].
type remote struct{ bucket *blob.Bucket }

// classify wraps the errors that another attempt would not mend in the sentinels that stop a store's retries.
func classify(err error) error {
	switch gcerrors.Code(err) {
	case gcerrors.NotFound:
		return fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	case gcerrors.PermissionDenied:
		return fmt.Errorf("%w: %w", fs.ErrPermission, err)
	}
	return err
}

func (r remote) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	reader, err := r.bucket.NewReader(ctx, name, nil)
	if err != nil {
		return nil, classify(err)
	}
	return reader, nil
}

func (r remote) Put(ctx context.Context, name string, data []byte) error {
	opts := &blob.WriterOptions{ContentType: "application/octet-stream"}
	return classify(r.bucket.WriteAll(ctx, name, data, opts))
}

func (r remote) Delete(ctx context.Context, name string) error {
	if err := r.bucket.Delete(ctx, name); gcerrors.Code(err) != gcerrors.NotFound {
		return classify(err)
	}
	return nil
}

func (r remote) List(ctx context.Context, prefix string) (names []string, _ error) {
	listing := r.bucket.List(&blob.ListOptions{Prefix: prefix})
	for {
		object, err := listing.Next(ctx)
		if err == io.EOF { //nolint:errorlint // a wrapped EOF is a connection that was dropped
			return names, nil
		}
		if err != nil {
			return nil, classify(err)
		}
		names = append(names, object.Key)
		if len(names) > maxNames || len(object.Key) > maxNameBytes {
			return nil, fmt.Errorf("%w: the listing of %s may have %d names, of %d bytes each",
				snapshot.ErrLimit, prefix, maxNames, maxNameBytes)
		}
	}
}
