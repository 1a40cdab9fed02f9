//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

var (
	// programDirs are the host's directories that the host image shows, and hiddenDirs the paths in them that it hides.
	programDirs = []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"}
	hiddenDirs  = []string{"/usr/src", "/usr/local/etc", "/usr/local/src", "/usr/local/var", "/usr/etc/npmrc"}

	// etcAllowed has patterns for the files in /etc that programs need in order to start. None of them says anything of
	// the host's users, network or services.
	etcAllowed = []string{
		"alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-*.path",
		"os-release", "debian_version", "alpine-release", "redhat-release", "lsb-release",
		"localtime", "timezone", "locale.alias", "protocols", "services", "mime.types", "magic", "inputrc",
		"terminfo", "fonts",
		"ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/certs/ca-bundle*", "pki/tls/cert.pem",
		"pki/ca-trust/extracted", "crypto-policies",
		"python3*/sitecustomize.py", "java-*/security", "java-*/jvm-*.cfg", "java-*/logging.properties",
		"maven/m2.conf", "maven/logging",
	}

	// packageStatePaths change when programs are installed, upgraded or removed. The image's id changes with them.
	packageStatePaths = []string{
		"/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/local/bin", "/usr/local/lib",
		"/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite", "/usr/lib/sysimage/rpm", "/lib/apk/db/installed",
		"/var/lib/pacman/local",
	}

	// etcWritten are the files in /etc that the image has in place of the host's.
	etcWritten = []struct{ name, text string }{
		{"passwd", "root:x:0:0:root:/root:/bin/sh\n" +
			"user:x:1000:1000::/home/user:/bin/sh\n" +
			"nobody:x:65534:65534::/nonexistent:/bin/false\n"},
		{"group", "root:x:0:\ntty:x:5:\nuser:x:1000:\nnogroup:x:65534:\n"},
		{"nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"},
	}
)

const (
	// maxEtcFile is the size above which a file of the host's /etc is left out.
	maxEtcFile = 16 << 20

	// hostIDPrefix starts the id of the host image.
	hostIDPrefix = "host:"

	// rootlessHost is the caveat of the host image without root.
	rootlessHost = "The host's programs cannot be changed, and outside /usr/local are read with this user's own " +
		"groups, because the host process is not root."
)

// hostImage returns the image that shows the host's programs. It has one small layer of its own, which is made again
// whenever the allowed part of /etc changes.
func (c imageCache) hostImage(ctx context.Context, dirs provider.Dirs) (*Image, error) {
	img := new(Image)
	skeleton := []entry{
		dirEntry("etc", 0o755), dirEntry("root", 0o700), dirEntry("run", 0o755), dirEntry("var", 0o755),
		dirEntry("var/tmp", 0o1777), dirEntry("home", 0o755), dirEntry("home/user", 0o755),
	}
	if hostfs.Privileged() {
		home := &skeleton[len(skeleton)-1]
		home.Uid = 1000
		home.Gid = 1000
	} else {
		img.Caveats = []string{rootlessHost}
	}
	for _, dir := range programDirs {
		info, err := os.Lstat(dir)
		if err != nil {
			continue
		}
		if info.IsDir() {
			skeleton = append(skeleton, dirEntry(dir, 0o755))
			img.HostDirs = append(img.HostDirs, HostDir{dir, hiddenIn(dir, dirs)})
		} else {
			skeleton = appendPublic(skeleton, dir, info)
		}
	}
	for _, file := range etcWritten {
		header := tar.Header{Typeflag: tar.TypeReg, Name: "etc/" + file.name, Mode: 0o644}
		skeleton = append(skeleton, entry{Header: header, text: file.text})
	}
	skeleton = appendEtc(skeleton)
	img.Env = hostEnv(img.HostDirs)

	id := digest.Canonical.Digester()
	for _, e := range skeleton {
		fmt.Fprintln(id.Hash(), e.Name, e.Linkname, e.Mode, e.Uid, e.Size, e.ModTime.UnixNano(), e.text)
	}
	if err := cache.Hold(ctx, c.dirs, c.layerDir(id.Digest())); err != nil {
		return nil, err
	}
	layer, _, err := c.cachedLayer(ctx, id.Digest(), func(tree string) (layerInfo, error) {
		archive, err := pack(skeleton)
		if err != nil {
			return layerInfo{}, err
		}
		return layerInfo{}, (&unpacker{dir: tree, room: maxImageSize}).unpack(ctx, archive)
	})
	fmt.Fprintln(id.Hash(), hostfs.Fingerprint(packageStatePaths...))
	img.ID = hostIDPrefix + id.Digest().Encoded()[:24]
	img.Layers = []string{layer}
	return img, err
}

// hiddenIn returns the paths, relative to the host directory dir, that the guest must not see.
func hiddenIn(dir string, dirs provider.Dirs) (hidden []string) {
	private := append([]string{dirs.State, dirs.Cache}, hiddenDirs...)
	if home, err := os.UserHomeDir(); err == nil {
		private = append(private, home)
	}
	if !hostfs.Privileged() && dir == "/usr" {
		private = append(private, notPublic("/usr/local")...)
	}
	for _, path := range append(private, "/home", "/root") {
		if path, err := hostfs.Resolve(path); err == nil && path != dir && hostfs.Contains(dir, path) {
			hidden = append(hidden, strings.TrimPrefix(path, dir+"/"))
		}
	}
	return hidden
}

// notPublic lists the paths under dir that not every user may read. They must be hidden from a guest that has this
// user's rights. It is used for /usr/local only: all of /usr would take too long, and the rest comes from packages.
func notPublic(dir string) (paths []string) {
	// Errors are ignored, since the guest cannot read what this process cannot.
	_ = filepath.Walk(dir, func(path string, info fs.FileInfo, _ error) error {
		if info == nil || info.Mode()&0o004 != 0 && (!info.IsDir() || info.Mode()&0o001 != 0) {
			return nil
		}
		paths = append(paths, path)
		if info.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
	return paths
}

// An entry is a file of the host image's own layer.
type entry struct {
	tar.Header
	// from is the host's file that has a regular file's contents. If from is empty, the contents are text.
	from, text string
}

// dirEntry returns the entry of a directory.
func dirEntry(name string, mode int64) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: mode}}
}

// appendEtc adds the host's files that match etcAllowed, as far as every user may read them.
func appendEtc(entries []entry) []entry {
	// Every sandbox on the host image waits for this, and a few patterns have hundreds of links each.
	found := make([][]entry, len(etcAllowed))
	var reading sync.WaitGroup
	for i, pattern := range etcAllowed {
		reading.Go(func() { found[i] = publicMatches("/etc/" + pattern) })
	}
	reading.Wait()
	return append(entries, slices.Concat(found...)...)
}

// publicMatches returns what everybody may read of the host's trees that match pattern.
func publicMatches(pattern string) (entries []entry) {
	matches, _ := filepath.Glob(pattern) // the patterns are well formed
	for _, match := range matches {
		if info, err := os.Lstat(match); err == nil && isPublicDir(filepath.Dir(match)) {
			entries = appendPublic(entries, match, info)
		}
	}
	return entries
}

// isPublicDir reports whether every user may search dir and all its parents.
func isPublicDir(dir string) bool {
	info, err := os.Stat(dir)
	return err == nil && info.Mode()&0o001 != 0 && (dir == "/" || isPublicDir(filepath.Dir(dir)))
}

// appendPublic adds what everybody may read of a host tree.
func appendPublic(entries []entry, path string, info fs.FileInfo) []entry {
	e := entry{Header: tar.Header{
		Name: path, Mode: int64(info.Mode().Perm()), Size: info.Size(), ModTime: info.ModTime(),
	}}
	switch mode := info.Mode(); {
	case mode&fs.ModeSymlink != 0:
		if target, err := os.Readlink(path); err == nil {
			e.Typeflag = tar.TypeSymlink
			e.Linkname = target
			return append(entries, e)
		}
	case mode.IsRegular() && mode&0o004 != 0 && info.Size() <= maxEtcFile:
		e.Typeflag = tar.TypeReg
		e.from = path
		return append(entries, e)
	case mode.IsDir() && mode&0o005 == 0o005:
		e.Typeflag = tar.TypeDir
		entries = append(entries, e)
		children, _ := os.ReadDir(path) // what cannot be read is left out
		for _, child := range children {
			if info, err := child.Info(); err == nil {
				entries = appendPublic(entries, filepath.Join(path, child.Name()), info)
			}
		}
	}
	return entries
}

// pack returns a tar archive of entries.
func pack(entries []entry) (*bytes.Buffer, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, e := range entries {
		data := []byte(e.text)
		if e.from != "" {
			var err error
			if data, err = os.ReadFile(e.from); err != nil {
				return nil, err
			}
		}
		e.Size = int64(len(data))
		if err := w.WriteHeader(&e.Header); err != nil {
			return nil, err
		}
		if _, err := w.Write(data); err != nil {
			return nil, err
		}
	}
	return &archive, w.Close()
}
