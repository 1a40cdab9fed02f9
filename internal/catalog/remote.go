package catalog

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/objects"
)

// A remote holds bundles of objects, a list for each of what it holds, and the
// snapshots' covers. Each is encrypted, and written after what it refers to.
const (
	remoteBundles = "bundles/"
	remoteLists   = "lists/"
	remoteCovers  = "snapshots/"

	bundleSize = 8 << 20
	maxBundle  = bundleSize + 2*objects.MaxSize
)

// Remote is snapshot.Remote.
type Remote interface {
	Get(ctx context.Context, name string) (io.ReadCloser, error)
	Put(ctx context.Context, name string, data []byte) error
	List(ctx context.Context, prefix string) ([]string, error)
	Delete(ctx context.Context, name string) error
}

func (c *Catalog) upload(ctx context.Context, remote Remote, name string, plain []byte) error {
	sealed, err := c.Encrypt(plain)
	if err == nil {
		err = remote.Put(ctx, name, sealed)
	}
	if err != nil {
		return fmt.Errorf("send %s: %w", name, err)
	}
	return nil
}

func (c *Catalog) download(ctx context.Context, remote Remote, name string) (data []byte, _ error) {
	r, err := remote.Get(ctx, name)
	if err == nil {
		defer r.Close()
		data, err = io.ReadAll(io.LimitReader(r, maxBundle))
	}
	if err == nil {
		data, err = c.Decrypt(data)
	}
	if err != nil {
		return nil, fmt.Errorf("fetch %.80q: %w", name, err)
	}
	return data, nil
}

// survey says which bundle holds each of a remote's objects. It passes over a list that
// is damaged or has lost its bundle, so that a push sends those objects again.
func (t *Tx) survey(ctx context.Context, remote Remote) (map[objects.Ref]string, error) {
	lists, err := remote.List(ctx, remoteLists)
	var bundles []string
	if err == nil {
		bundles, err = remote.List(ctx, remoteBundles)
	}
	if err != nil {
		return nil, fmt.Errorf("list the remote store: %w", err)
	}
	slices.Sort(bundles)
	where := map[objects.Ref]string{}
	for _, name := range lists {
		bundle := strings.TrimPrefix(name, remoteLists)
		if _, found := slices.BinarySearch(bundles, remoteBundles+bundle); !found || bundle == "" {
			continue
		}
		list, err := t.downloadList(ctx, remote, name)
		if err != nil && !errors.Is(err, objects.ErrCorrupt) {
			return nil, err
		}
		// It names its bundle itself, so that a remote cannot pass one list for another.
		if refs, ok := bytes.CutPrefix(list, []byte(bundle+"\n")); ok && len(refs)%len(objects.Ref{}) == 0 {
			for ref := range slices.Chunk(refs, len(objects.Ref{})) {
				where[objects.Ref(ref)] = bundle
			}
		}
	}
	return where, nil
}

// downloadList asks once for each, since none changes and each has a random name.
func (c *Catalog) downloadList(ctx context.Context, remote Remote, name string) ([]byte, error) {
	if list, known := c.lists.Load(name); known {
		return list.([]byte), nil
	}
	list, err := c.download(ctx, remote, name)
	if err == nil && bytes.HasPrefix(list, []byte(strings.TrimPrefix(name, remoteLists)+"\n")) {
		c.lists.Store(name, list)
	}
	return list, err
}

// Push sends what the remote lacks of a snapshot, and returns how many bytes that was.
func (t *Tx) Push(ctx context.Context, s Snapshot, remote Remote) (sent int64, _ error) {
	there, err := t.survey(ctx, remote)
	if err != nil {
		return 0, err
	}
	meter := t.Meter("push", s.ID[:12], Unknown)
	defer meter.End()
	var bundle bytes.Buffer
	var list []byte
	flush := func() error {
		if len(list) == 0 {
			return nil
		}
		name := strings.ToLower(rand.Text())
		_ = objects.WriteBlob(&bundle, objects.Blob{}) // a buffer does not fail
		if err := t.upload(ctx, remote, remoteBundles+name, bundle.Bytes()); err != nil {
			return err
		}
		err := t.upload(ctx, remote, remoteLists+name, append([]byte(name+"\n"), list...))
		sent, list = sent+int64(bundle.Len()), nil
		meter.Add(bundle.Len())
		bundle.Reset()
		return err
	}
	err = t.eachObject(ctx, s, func(ref objects.Ref) error {
		if there[ref] != "" {
			return nil
		}
		blob, err := t.GetBlob(ref)
		if err != nil {
			return err
		}
		if list = append(list, ref[:]...); objects.WriteBlob(&bundle, blob) == nil && bundle.Len() < bundleSize {
			return nil
		}
		return flush()
	})
	if err == nil {
		err = flush()
	}
	if err == nil {
		err = t.writeCover(&bundle, s)
	}
	if err != nil {
		return sent, err
	}
	return sent, t.upload(ctx, remote, remoteCovers+s.ID, bundle.Bytes())
}

// Pull fetches what the store lacks of a snapshot. Each bundle is kept as it
// comes, so that a second attempt goes on from there.
func (t *Tx) Pull(ctx context.Context, id string, remote Remote) (s Snapshot, _ error) {
	if !IsID(id) {
		return s, fmt.Errorf("%w; a remote store needs the whole id", NotFound(id))
	}
	cover, err := t.download(ctx, remote, remoteCovers+id)
	if errors.Is(err, fs.ErrNotExist) {
		return s, fmt.Errorf("%w in the remote store", NotFound(id))
	} else if err != nil {
		return s, err
	}
	s, key, err := t.readCover(bytes.NewReader(cover))
	if err != nil {
		return s, err
	}
	if s.ID != id {
		return s, objects.Corrupt("the remote store has another snapshot in place of %.12s", id)
	}
	there, err := t.survey(ctx, remote)
	if err != nil {
		return s, err
	}
	meter := t.Meter("pull", id[:12], Unknown)
	defer meter.End()
	err = t.eachObject(ctx, s, func(ref objects.Ref) error {
		has, err := t.Has(ref)
		if !has && err == nil && there[ref] != "" {
			if err = t.fetchBundle(ctx, remote, there[ref], meter); err == nil {
				has, err = t.Has(ref)
			}
		}
		if !has && err == nil {
			return objects.Corrupt("the remote store lacks object %.12s", ref)
		}
		return err
	})
	if err != nil {
		return s, err
	}
	return s, t.Add(s, key)
}

func (t *Tx) fetchBundle(ctx context.Context, remote Remote, name string, meter *Meter) error {
	bundle, err := t.download(ctx, remote, remoteBundles+name)
	if err != nil {
		return err
	}
	meter.Add(len(bundle))
	if err := objects.ReadBlobs(bufio.NewReader(bytes.NewReader(bundle)), t.PutBlob); err != nil {
		return err
	}
	return t.Commit()
}
