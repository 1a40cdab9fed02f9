package remote

import (
	"bytes"
	"context"
	"io"
	"io/fs"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// smallWrite is the size up to which a file is simply sent. Asking what the far side has would cost more.
const smallWrite = 256 << 10

// agentFiles are all that a guest's files can do.
type agentFiles interface {
	provider.Files
	provider.AttributeSetter
	provider.TimeSetter
	provider.Searcher
	provider.Syncer
}

// files sends only the chunks of an archive or a large file that the far side has not had before.
type files struct {
	agentFiles
	session *session
	user    string
}

// Files implements [provider.Instance].
func (i *instance) Files(user string) provider.Files {
	return files{i.Client.Files(user).(agentFiles), i.session, user}
}

func (f files) Write(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	var start bytes.Buffer
	if _, err := start.ReadFrom(io.LimitReader(r, smallWrite)); err != nil {
		return err
	}
	if start.Len() < smallWrite {
		return f.agentFiles.Write(ctx, path, &start, mode)
	}
	return f.upload(ctx, via.Upload{User: f.user, Path: path, Mode: mode}, io.MultiReader(&start, r))
}

func (f files) Unpack(ctx context.Context, dir string, r io.Reader) error {
	return f.upload(ctx, via.Upload{User: f.user, Path: dir, IsArchive: true}, r)
}

func (f files) upload(ctx context.Context, args via.Upload, r io.Reader) error {
	return f.session.inCall(ctx, via.CallUpload, args, func(c wire.Call) error {
		return via.SendChunks(ctx, c, &via.None{}, func(w io.Writer) error {
			_, err := io.Copy(w, r)
			return err
		})
	})
}
