package catalog

import (
	"context"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

// TopOf is like Top, but returns the zero Node for the zero Ref.
func (t *Tx) TopOf(ref objects.Ref) (merkle.Node, error) {
	if ref.IsZero() {
		return merkle.Node{}, nil
	}
	return t.Top(ref)
}

// Finish applies the changes in b to the tree base, which may be zero, and stores the result as a tree. It returns the
// zero Ref if base is zero and b has no entry.
func (t *Tx) Finish(b *merkle.Builder, base objects.Ref) (objects.Ref, error) {
	top, err := t.TopOf(base)
	if err != nil {
		return objects.Ref{}, err
	}
	top, err = b.Over(top)
	if err != nil || !top.Mode.IsDir() {
		return objects.Ref{}, err
	}
	return t.PutTree(top)
}

// WriteTree writes the tree ref to w, and reports its progress as the given action.
func (t *Tx) WriteTree(ctx context.Context, ref objects.Ref, action string, w provider.TreeWriter) error {
	top, err := t.Top(ref)
	if err != nil {
		return err
	}
	meter := t.Meter(action, ref.String()[:12], top.Below.Bytes)
	defer meter.End()
	return t.Write(ctx, top, meter.Over(w))
}

// Source returns the tree ref as a source, for an engine that copies trees and needs no checkout. The caller must
// protect the tree with [Tx.Hold]. The source of the zero Ref is nil.
func (c *Catalog) Source(ref objects.Ref) provider.TreeSource {
	if ref.IsZero() {
		return nil
	}
	return func(ctx context.Context, w provider.TreeWriter) error {
		return c.Do(ctx, func(t *Tx) error { return t.WriteTree(ctx, ref, "copy", w) })
	}
}

// CopyTreeFrom copies the tree ref from another store, and protects the copy as [Tx.Hold] does.
func (t *Tx) CopyTreeFrom(ctx context.Context, from *Catalog, ref objects.Ref) (Checkout, error) {
	err := from.Do(ctx, func(lender *Tx) error {
		marker := merkle.Marker{Found: func(object objects.Ref) error {
			blob, err := lender.GetBlob(object)
			if err != nil {
				return err
			}
			return t.PutBlob(blob)
		}}
		return marker.Mark(ctx, lender.Forest, ref)
	})
	if err != nil {
		return Checkout{}, err
	}
	if err := t.Commit(); err != nil {
		return Checkout{}, err
	}
	return t.Hold(ctx, ref)
}
