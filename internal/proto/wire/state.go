package wire

import (
	"context"
	"io"
	"io/fs"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Thaw is what a frozen guest needs in order to continue.
type Thaw struct {
	// Now, in Unix nanoseconds, and Seed reset the clock and the random numbers of a guest that has its own kernel.
	Now  int64
	Seed []byte
	// Restored is set when the guest's memory has just come from a snapshot.
	Restored bool
}

// A Walk asks for a directory, with all that is below it.
type Walk struct {
	Dir string
	// Skip lists paths to leave out, relative to Dir.
	Skip []string
	// FindHoles is for a kernel that does not say where a file's holes are.
	FindHoles bool
}

// An Owner gives the user and group that one file is to have. Mode is the file's mode, which must survive the change.
type Owner struct {
	Path     string
	Mode     fs.FileMode
	UID, GID uint32
}

// State is the part of an [Agent] that snapshots use.
type State interface {
	Freeze(ctx context.Context) error
	Thaw(thaw Thaw) error
	// PrepareDump ends outbound connections and their interface, and lets the agent
	// be traced, until the thaw.
	PrepareDump() error
	Mount(layer int, at string) error
	Copy(ctx context.Context, layer int, at string, write func(provider.TreeWriter) error) error
	Chown(owners []Owner) error
	Walk(ctx context.Context, walk Walk, w provider.TreeWriter) error
	Changes(ctx context.Context, layer int, w provider.TreeWriter) error
}

// Freeze stops the guest's commands.
func (c *Client) Freeze(ctx context.Context) error { return c.do(ctx, request{Op: opFreeze}) }

// Thaw undoes Freeze and PrepareDump.
func (c *Client) Thaw(ctx context.Context, thaw Thaw) error {
	return c.do(ctx, request{Op: opThaw, Thaw: &thaw})
}

// PrepareDump readies a frozen guest for CRIU, as [State] describes.
func (c *Client) PrepareDump(ctx context.Context) error { return c.do(ctx, request{Op: opPrepareDump}) }

// Mount has the agent put in place a layer that the engine has supplied.
func (c *Client) Mount(ctx context.Context, layer int, at string) error {
	return c.do(ctx, request{Op: opMount, Layer: layer, Target: at})
}

// Copy has the agent make a layer out of the tree that write sends.
func (c *Client) Copy(ctx context.Context, layer int, at string, write func(provider.TreeWriter) error) error {
	sendTree := func(to *call) error { return tree.Encode(dataWriter{ctx, to}, write) }
	return c.send(ctx, request{Op: opCopy, Layer: layer, Target: at}, sendTree)
}

// Chown sets the owners of files in the guest.
func (c *Client) Chown(ctx context.Context, owners []Owner) error {
	return c.do(ctx, request{Op: opChown, Owners: owners})
}

// Walk writes a directory of the guest.
func (c *Client) Walk(ctx context.Context, walk Walk, w provider.TreeWriter) error {
	return c.fetchTree(ctx, request{Op: opWalk, Walk: &walk}, w)
}

// Changes writes the changes in a layer that the agent holds.
func (c *Client) Changes(ctx context.Context, layer int, w provider.TreeWriter) error {
	return c.fetchTree(ctx, request{Op: opChanges, Layer: layer}, w)
}

// fetchTree makes a call whose answer is an encoded tree, and writes the tree to w.
func (c *Client) fetchTree(ctx context.Context, req request, w provider.TreeWriter) error {
	call, err := c.begin(ctx, req)
	if err != nil {
		return err
	}
	defer call.Close()
	return tree.Decode(&dataReader{ctx: ctx, call: call}, w)
}

// serveState serves req, if that is a call to [State].
func serveState(ctx context.Context, c *call, guest Agent, req request) (handled bool, _ error) {
	var out io.Writer = dataWriter{ctx, c}
	switch {
	case req.Op == opFreeze:
		return true, c.acknowledge(ctx, guest.Freeze(ctx))
	case req.Op == opThaw && req.Thaw != nil:
		return true, c.acknowledge(ctx, guest.Thaw(*req.Thaw))
	case req.Op == opPrepareDump:
		return true, c.acknowledge(ctx, guest.PrepareDump())
	case req.Op == opMount:
		return true, c.acknowledge(ctx, guest.Mount(req.Layer, req.Target))
	case req.Op == opCopy:
		write := func(w provider.TreeWriter) error { return tree.Decode(&dataReader{ctx: ctx, call: c}, w) }
		return true, c.acknowledge(ctx, guest.Copy(ctx, req.Layer, req.Target, write))
	case req.Op == opChown:
		return true, c.acknowledge(ctx, guest.Chown(req.Owners))
	case req.Op == opWalk && req.Walk != nil:
		return true, tree.Encode(out, func(w provider.TreeWriter) error { return guest.Walk(ctx, *req.Walk, w) })
	case req.Op == opChanges:
		return true, tree.Encode(out, func(w provider.TreeWriter) error { return guest.Changes(ctx, req.Layer, w) })
	}
	return false, nil
}
