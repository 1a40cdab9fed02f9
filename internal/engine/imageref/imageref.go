// Package imageref reads the text that names an image.
package imageref

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// Kind is the form of a reference. Its value is the prefix, if the form has one.
type Kind string

// These are the forms of a reference.
const (
	Registry Kind = "registry"
	Host     Kind = "host"
	WasmFile Kind = "wasm-file"
	Layout   Kind = "oci:"
	Archive  Kind = "docker-archive:"
	Dir      Kind = "dir:"
	WasmDir  Kind = "wasm:"
	// No provider sees these two, since the manager turns them into a Layout.
	Built      Kind = "built:"
	Dockerfile Kind = "dockerfile:"
)

// A Ref names an image.
type Ref struct {
	Kind Kind
	// Name is the registry reference, as it was written, or the name of a built image.
	Name string
	// Digest, if set, picks one of the built images that have had that name.
	Digest digest.Digest
	// Path is the host's file or directory, for the forms that have one.
	Path string
	// Tag picks an image in a layout.
	Tag string
}

// Parse reads a reference. The forms with a prefix, "host" and FILE.wasm come first; anything else must name an image
// in a registry.
func Parse(text string) (Ref, error) {
	if text == string(Host) {
		return Ref{Kind: Host}, nil
	}
	if name, isBuilt := strings.CutPrefix(text, string(Built)); isBuilt {
		return ParseBuilt(name)
	}
	for _, kind := range []Kind{Layout, Archive, Dir, WasmDir, Dockerfile} {
		path, ok := strings.CutPrefix(text, string(kind))
		if !ok {
			continue
		}
		ref := Ref{Kind: kind, Path: path}
		if kind == Layout {
			ref.Path, ref.Tag = splitTag(path)
		}
		if ref.Path == "" {
			return Ref{}, fmt.Errorf("image %q needs a path after the colon", text)
		}
		return ref, nil
	}
	if strings.HasSuffix(text, ".wasm") {
		return Ref{Kind: WasmFile, Path: text}, nil
	}
	if _, err := reference.ParseDockerRef(text); err != nil {
		return Ref{}, fmt.Errorf("image %q: %w; use NAME[:TAG], oci:DIR[:TAG], docker-archive:FILE, dir:DIR, "+
			"built:NAME, dockerfile:PATH, FILE.wasm, wasm:DIR or host", text, err)
	}
	return Ref{Kind: Registry, Name: text}, nil
}

// ParseBuilt reads NAME[:TAG][@DIGEST] as a built image. The tag "latest" is the same as none.
func ParseBuilt(text string) (Ref, error) {
	parsed, err := reference.Parse(text)
	if _, isNamed := parsed.(reference.Named); err != nil || !isNamed {
		return Ref{}, fmt.Errorf("%.100q is not an image's name: use lower-case letters, digits, '.', '_', '-' and '/', "+
			"and perhaps :TAG", text)
	}
	name, pin, _ := strings.Cut(text, "@")
	return Ref{Kind: Built, Name: strings.TrimSuffix(name, ":latest"), Digest: digest.Digest(pin)}, nil
}

// AsBuilt returns the built image that a resolved reference stands for, without its digest. For a reference of another
// kind, it returns that.
func (r Ref) AsBuilt() Ref {
	r.Digest = ""
	if r.Kind == Dockerfile {
		return Ref{Kind: Built, Name: "dockerfile/" + digest.FromString(r.Path).Encoded()[:16]}
	}
	return r
}

// splitTag splits DIR:TAG. Both parts may have colons, so it takes the longest DIR that exists.
func splitTag(text string) (dir, tag string) {
	for end := len(text); end > 0; end = strings.LastIndexByte(text[:end], ':') {
		if info, err := os.Stat(text[:end]); err == nil && info.IsDir() {
			return text[:end], strings.TrimPrefix(text[end:], ":")
		}
	}
	dir, tag, _ = strings.Cut(text, ":")
	return dir, tag
}

// Resolved returns r with an absolute path that has no symbolic links. A module
// keeps its own name, since that is the name of its command.
func (r Ref) Resolved() (Ref, error) {
	if r.Path == "" {
		return r, nil
	}
	resolve := hostfs.Resolve
	if r.Kind == WasmFile {
		resolve = hostfs.ResolveParent
	}
	path, err := resolve(r.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return r, fmt.Errorf("%w: %s does not exist; check the path", provider.ErrImageNotFound, r.Path)
	}
	if err != nil {
		return r, fmt.Errorf("image %s: %w", r, fileops.Cause(err))
	}
	r.Path = path
	return r, nil
}

// String returns the reference in the form that [Parse] reads.
func (r Ref) String() string {
	switch {
	case r.Kind == Registry:
		return r.Name
	case r.Kind == Built:
		return strings.TrimSuffix(string(Built)+r.Name+"@"+string(r.Digest), "@")
	case r.Kind == WasmFile:
		return r.Path
	case r.Tag != "":
		return string(r.Kind) + r.Path + ":" + r.Tag
	}
	return string(r.Kind) + r.Path
}

// Feature returns the feature that an engine must declare to run the image.
func (r Ref) Feature() provider.Feature {
	switch r.Kind {
	case Host:
		return provider.HostImage
	case Dir:
		return provider.DirImages
	case WasmFile, WasmDir:
		return provider.WasmImages
	}
	return provider.OCIImages
}
