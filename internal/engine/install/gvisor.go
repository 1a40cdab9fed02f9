// Package install fetches an engine's release into the user's own directory. Nothing calls it unless the user asks.
package install

import (
	"archive/tar"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// GVisorSite is where gVisor's makers publish its releases.
const GVisorSite = "https://storage.googleapis.com/gvisor/releases/release"

const (
	// archiveName is a release's one file. A release before July 2026 has only programName.
	archiveName, programName = "gvisor.tar.bz2", "runsc"
	// sidecars is the archive's directory of programs that runsc needs beside it.
	sidecars = "gvisor-bin"
	// maxSize bounds a download, and what it unpacks to.
	maxSize = 2 << 30
)

// A Release says what to fetch.
type Release struct {
	// Site has a directory for each release, of which Name is one.
	Site, Name string
	// SHA512, if set, takes the place of the published sum.
	SHA512 string
}

// GVisor installs a release, and returns the path and the version of its runsc. Each release gets a directory of its
// own beside binDir, and stays there, since saved memory resumes only on the release that saved it. binDir gets a
// link to the new one, last of all.
func GVisor(ctx context.Context, release Release, binDir string) (link, version string, _ error) {
	machine := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	switch {
	case runtime.GOOS != "linux" || machine == "":
		return "", "", errors.New("it runs only on Linux, on amd64 and arm64")
	case binDir == "":
		return "", "", errors.New("this user has no home; set XDG_DATA_HOME")
	}
	from, err := url.JoinPath(release.Site, release.Name, machine)
	if err != nil {
		return "", "", err
	}
	if err := os.MkdirAll(binDir, 0o755); err != nil {
		return "", "", err
	}
	top := filepath.Dir(binDir)
	link = filepath.Join(binDir, programName)
	_ = cache.SweepDrafts(top) // what a killed attempt left only takes room
	err = cache.InDraft(top, func(draft string) error {
		unpacked := filepath.Join(draft, "release")
		sum, err := fetchInto(ctx, unpacked, from, release.SHA512)
		if err != nil {
			return err
		}
		if version, err = versionOf(ctx, filepath.Join(unpacked, programName)); err != nil {
			return err
		}
		name := "gvisor-" + sum[:16]
		if err := os.Rename(unpacked, filepath.Join(top, name)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := os.Symlink(filepath.Join("..", name, programName), filepath.Join(draft, programName)); err != nil {
			return err
		}
		return os.Rename(filepath.Join(draft, programName), link)
	})
	return link, version, err
}

// fetchInto fills the new directory dir with the release at the URL from, and returns the sum of what it downloaded.
func fetchInto(ctx context.Context, dir, from, wantedSum string) (sum string, _ error) {
	for _, path := range []string{dir, filepath.Join(dir, sidecars)} {
		if err := os.Mkdir(path, 0o755); err != nil {
			return "", err
		}
		if err := os.Chmod(path, 0o755); err != nil { // gVisor's parts run under other ids, whatever the umask was
			return "", err
		}
	}
	archive := filepath.Join(filepath.Dir(dir), archiveName)
	sum, err := download(ctx, archive, from+"/"+archiveName, wantedSum)
	if errors.Is(err, errAbsent) {
		return download(ctx, filepath.Join(dir, programName), from+"/"+programName, wantedSum)
	}
	if err != nil {
		return "", err
	}
	return sum, unpack(archive, dir)
}

// unpack takes runsc and its sidecars out of an archive, and nothing else.
func unpack(archive, dir string) error {
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	entries := tar.NewReader(io.LimitReader(bzip2.NewReader(file), maxSize))
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("%s: %w", archiveName, err)
		}
		name := path.Clean(header.Name)
		if header.Typeflag != tar.TypeReg || name != programName && path.Dir(name) != sidecars {
			continue
		}
		if err := writeProgram(filepath.Join(dir, name), entries); err != nil {
			return err
		}
	}
}

// writeProgram writes a file that everybody may run, and syncs it.
func writeProgram(path string, contents io.Reader) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, copyErr := io.Copy(file, contents)
	modeErr := file.Chmod(0o755)
	syncErr := file.Sync()
	return errors.Join(copyErr, modeErr, syncErr, file.Close())
}

// versionOf runs a runsc that has been verified, to see that it works on this machine.
func versionOf(ctx context.Context, runsc string) (string, error) {
	output, err := exec.CommandContext(ctx, runsc, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("the release's %s does not run: %w", programName, err)
	}
	first, _, _ := strings.Cut(string(output), "\n")
	return printable.Line(first), nil
}
