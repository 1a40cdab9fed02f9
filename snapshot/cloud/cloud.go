// Package cloud keeps snapshots in a bucket of gocloud.dev/blob: S3, Google Cloud
// Storage, Azure or a directory. Import the driver that you need.
//
//	bucket, err := blob.OpenBucket(ctx, "s3://snapshots?region=eu-west-1")
//	sent, err := store.Push(ctx, id, cloud.Remote(bucket))
package cloud

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/sandbox/sandbox/snapshot"
)

// A million bundles are 8 TiB.
const maxNames, maxName = 1 << 20, 1024

// Remote returns a bucket as a remote store. The caller still closes the bucket.
func Remote(bucket *blob.Bucket) snapshot.Remote { return remote{bucket} }

type remote struct{ bucket *blob.Bucket }

func (r remote) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	reader, err := r.bucket.NewReader(ctx, name, nil)
	switch {
	case gcerrors.Code(err) == gcerrors.NotFound:
		return nil, fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	case err != nil:
		return nil, err
	}
	return reader, nil
}

func (r remote) Put(ctx context.Context, name string, data []byte) error {
	return r.bucket.WriteAll(ctx, name, data, &blob.WriterOptions{ContentType: "application/octet-stream"})
}

func (r remote) Delete(ctx context.Context, name string) error {
	if err := r.bucket.Delete(ctx, name); gcerrors.Code(err) != gcerrors.NotFound {
		return err
	}
	return nil
}

func (r remote) List(ctx context.Context, prefix string) (names []string, _ error) {
	for listing := r.bucket.List(&blob.ListOptions{Prefix: prefix}); ; {
		object, err := listing.Next(ctx)
		if errors.Is(err, io.EOF) {
			return names, nil
		}
		if err != nil {
			return nil, err
		}
		if names = append(names, object.Key); len(names) > maxNames || len(object.Key) > maxName {
			return nil, fmt.Errorf("%w: the listing of %s is too long", snapshot.ErrLimit, prefix)
		}
	}
}
