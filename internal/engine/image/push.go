//go:build linux

package image

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// push uploads the image that m describes to the repository of name, unless that has the reference pinned already. The
// manifest goes last.
func (c imageCache) push(ctx context.Context, src source, m *manifest, name reference.Named, pinned string) error {
	return c.withLock(ctx, "push-"+m.self.Digest.Encoded(), func() error {
		resolver := newEndpoint(ctx, name)
		if _, _, err := resolver.Resolve(ctx, pinned); err == nil {
			return nil
		}
		return c.pushAll(ctx, src, m, resolver, pinned)
	})
}

// pushAll uploads each blob of an image that the registry lacks, and then the manifest.
func (c imageCache) pushAll(ctx context.Context, src source, m *manifest, to *endpoint, pinned string) error {
	pusher, err := to.Pusher(ctx, pinned)
	if err != nil {
		return err
	}
	for _, desc := range append(slices.Clone(m.Layers), m.Config, m.self) {
		if err := c.pushBlob(ctx, src, desc, pusher); err != nil {
			return err
		}
	}
	return nil
}

// pushBlob uploads one blob, unless the registry has it.
func (c imageCache) pushBlob(ctx context.Context, src source, desc ocispec.Descriptor, pusher remotes.Pusher) error {
	if err := src.fetch(ctx, desc); err != nil {
		return err
	}
	blob, err := src.open(desc)
	if err != nil {
		return err
	}
	defer blob.Close()
	w, err := pusher.Push(ctx, desc)
	if errdefs.IsAlreadyExists(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer w.Close()
	return content.Copy(ctx, w, blob, desc.Size, desc.Digest) // Copy rewinds the blob if the registry asks for a login
}

// Containerd's writer waits for ever, whatever its context, for an upload whose request was never sent.
// What follows covers the two ways in which that can happen.

// A closingAuthorizer closes the body of a request that it stops.
type closingAuthorizer struct{ docker.Authorizer }

func (a closingAuthorizer) Authorize(ctx context.Context, req *http.Request) error {
	err := a.Authorizer.Authorize(ctx, req)
	if err != nil && req.Body != nil {
		req.Body.Close()
	}
	return err
}

var errUploadAddress = errors.New("the registry gave an upload a malformed address")

// checkUploadAddress refuses a location that containerd, having unescaped it, could not parse again.
func checkUploadAddress(location string) error {
	escaped, _, _ := strings.Cut(location, "?")
	plain, err := url.PathUnescape(escaped)
	if err != nil || strings.Contains(plain, "%") || strings.ContainsFunc(plain, unicode.IsControl) {
		return errUploadAddress
	}
	return nil
}
