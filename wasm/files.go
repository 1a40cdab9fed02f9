package wasm

import (
	"context"
	"io"

	"github.com/sandbox/sandbox/internal/engine/jailfs"
	"github.com/sandbox/sandbox/internal/search"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

func (i *instance) Files(string) provider.Files {
	return files{fileops.Files{FS: i.fsys, Dir: i.info.Dir}, i.fsys}
}

// files is the sandbox's [provider.Files]. It shows every file as root's, whoever owns the file on the host.
type files struct {
	fileops.Files
	fsys *jailfs.FS
}

// Search implements [provider.Searcher].
func (f files) Search(ctx context.Context, top string, s provider.Search, found func(provider.Match) error) error {
	return search.Run(ctx, f.Files, top, s, found)
}

func asRoot(info provider.FileInfo) provider.FileInfo {
	info.UID, info.GID = 0, 0
	return info
}

func (f files) Open(ctx context.Context, path string, offset int64) (io.ReadCloser, provider.FileInfo, error) {
	r, info, err := f.Files.Open(ctx, path, offset)
	return r, asRoot(info), err
}

func (f files) Stat(ctx context.Context, path string, followLink bool) (provider.FileInfo, error) {
	info, err := f.Files.Stat(ctx, path, followLink)
	return asRoot(info), err
}

func (f files) List(ctx context.Context, path string) ([]provider.FileInfo, error) {
	list, err := f.Files.List(ctx, path)
	for i := range list {
		list[i] = asRoot(list[i])
	}
	return list, err
}

func (f files) Watch(_ context.Context, dir string, recursive bool) (provider.Watcher, error) {
	return f.fsys.Watch(f.Abs(dir), recursive)
}
