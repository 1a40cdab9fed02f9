package wire

import (
	"bufio"
	"context"
	"time"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

// serveFiles serves a call on the guest's files.
func serveFiles(ctx context.Context, c *call, f provider.Files, req request) error {
	switch req.Op {
	case opOpen:
		return sendFile(ctx, c, f, req)
	case opWrite:
		return c.acknowledge(ctx, f.Write(ctx, req.Path, &dataReader{ctx: ctx, call: c}, req.Mode))
	case opUnpack:
		return c.acknowledge(ctx, f.Unpack(ctx, req.Path, &dataReader{ctx: ctx, call: c}))
	case opPack:
		return sendArchive(ctx, c, f, req.Path)
	case opStat:
		info, err := f.Stat(ctx, req.Path, req.FollowLink)
		if err != nil {
			return err
		}
		return c.sendValue(ctx, packInfo(info))
	case opList:
		return sendEntries(ctx, c, f, req.Path)
	case opMkdir:
		return c.acknowledge(ctx, f.Mkdir(ctx, req.Path, req.Mode))
	case opRename:
		return c.acknowledge(ctx, f.Rename(ctx, req.Path, req.Target))
	case opRemove:
		return c.acknowledge(ctx, f.Remove(ctx, req.Path, req.Recursive))
	case opChmod:
		return c.acknowledge(ctx, f.Chmod(ctx, req.Path, req.Mode))
	case opSetOwner:
		return c.acknowledge(ctx, f.Chown(ctx, req.Path, req.UID, req.GID))
	case opSetAttribute:
		if setter, ok := f.(provider.AttributeSetter); ok {
			return c.acknowledge(ctx, setter.SetAttribute(ctx, req.Path, req.Target, string(req.Data)))
		}
	case opSetModTime:
		if setter, ok := f.(provider.TimeSetter); ok {
			return c.acknowledge(ctx, setter.SetModTime(ctx, req.Path, time.Unix(req.Seconds, req.Nanoseconds)))
		}
	case opSymlink:
		return c.acknowledge(ctx, f.Symlink(ctx, req.Target, req.Path))
	case opLink:
		return c.acknowledge(ctx, f.Link(ctx, req.Target, req.Path))
	case opSearch:
		if searcher, ok := f.(provider.Searcher); ok && req.Search != nil {
			return sendMatches(ctx, c, searcher, req)
		}
	case opSync:
		if syncer, ok := f.(provider.Syncer); ok {
			return c.acknowledge(ctx, syncer.Sync(ctx, req.Path))
		}
	case opWatch:
		return sendChanges(ctx, c, f, req)
	}
	return unknownOp(req.Op)
}

// sendFile sends a file's description, and then its contents.
func sendFile(ctx context.Context, c *call, f provider.Files, req request) error {
	file, info, err := f.Open(ctx, req.Path, req.Offset)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := c.sendValue(ctx, packInfo(info)); err != nil {
		return err
	}
	return c.sendAll(ctx, file)
}

// sendArchive sends what [provider.Files.Pack] writes for dir.
func sendArchive(ctx context.Context, c *call, f provider.Files, dir string) error {
	w := bufio.NewWriterSize(dataWriter{ctx, c}, mux.MaxMessage)
	if err := f.Pack(ctx, dir, w); err != nil {
		return err
	}
	if err := w.Flush(); err != nil {
		return err
	}
	c.CloseSend()
	return nil
}

// sendEntries sends the description of each entry of dir.
func sendEntries(ctx context.Context, c *call, f provider.Files, dir string) error {
	list, err := f.List(ctx, dir)
	if err != nil {
		return err
	}
	packed := make([]fileInfo, len(list))
	for i, info := range list {
		packed[i] = packInfo(info)
	}
	return sendList(ctx, c, packed)
}

func sendMatches(ctx context.Context, c *call, searcher provider.Searcher, req request) error {
	send := func(m provider.Match) error { return c.sendValue(ctx, m) }
	if err := searcher.Search(ctx, req.Path, *req.Search, send); err != nil {
		return err
	}
	c.CloseSend()
	return nil
}

// sendChanges acknowledges a watch, and then sends each change until the call ends.
func sendChanges(ctx context.Context, c *call, f provider.Files, req request) error {
	w, err := f.Watch(ctx, req.Path, req.Recursive)
	if err != nil {
		return err
	}
	defer w.Close()
	if err := c.sendValue(ctx, none{}); err != nil {
		return err
	}
	for {
		change, err := w.Next(ctx)
		if err != nil {
			return err
		}
		if err := c.sendValue(ctx, change); err != nil {
			return err
		}
	}
}
