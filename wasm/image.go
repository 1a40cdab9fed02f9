package wasm

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	extension  = ".wasm"
	maxModules = 256
	// minImageMemory is what an image may use under a lower memory limit. An image's code is shared by all its
	// sandboxes, and a small program needs more memory to be compiled than to be run.
	minImageMemory = 96 << 20
)

// An image maps the name of each command to its module.
type image map[string]*module

// loadImage compiles every module of the image that cfg names. The caller must release the image.
func loadImage(ctx context.Context, c *compiler, cfg provider.Config) (image, error) {
	paths, err := modulePaths(cfg.Image)
	if err != nil {
		return nil, err
	}
	allowance := new(budget)
	if cfg.Limits.Memory > 0 {
		allowance.limit = max(cfg.Limits.Memory, minImageMemory)
	}
	payer := newAccount(allowance)
	img := image{}
	for _, path := range paths {
		m, err := loadModule(ctx, c, path, cfg, payer)
		if err != nil {
			img.release(c)
			return nil, fmt.Errorf("%w: %s: %w", provider.ErrBadImage, path, fileops.Cause(err))
		}
		img[strings.TrimSuffix(filepath.Base(path), extension)] = m
		if err := payer.hold(m); err != nil {
			img.release(c)
			return nil, fmt.Errorf("%w: %s: %w", provider.ErrBadImage, path, fileops.Cause(err))
		}
	}
	return img, nil
}

// modulePaths returns the .wasm files of an image, which is one such file or a directory of them.
func modulePaths(text string) ([]string, error) {
	ref, err := imageref.Parse(text)
	if err != nil || ref.Kind == imageref.WasmFile {
		return []string{ref.Path}, err
	}
	entries, err := os.ReadDir(ref.Path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", provider.ErrBadImage, err)
	}
	var paths []string
	for _, entry := range entries {
		// Hidden files include the "._" companions that macOS leaves.
		if name := entry.Name(); strings.HasSuffix(name, extension) && !strings.HasPrefix(name, ".") {
			paths = append(paths, filepath.Join(ref.Path, name))
		}
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("%w: %s holds no %s file", provider.ErrImageNotFound, ref.Path, extension)
	}
	if len(paths) > maxModules {
		return nil, fmt.Errorf("%w: %w: %s holds %d modules, and the most is %d", provider.ErrBadImage, provider.ErrLimit,
			ref.Path, len(paths), maxModules)
	}
	return paths, nil
}

// loadModule acquires the module in one file of an image, and reports progress if the module must be compiled.
func loadModule(ctx context.Context, c *compiler, path string, cfg provider.Config, payer *account) (*module, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	began := time.Now()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, fileops.ErrNotRegular
	}
	from := origin{path, hostfs.StampOf(info)}
	if m := c.acquireUnchanged(from); m != nil {
		return m, nil
	}
	if err := checkSize(info.Size()); err != nil {
		return nil, err
	}
	if !payer.memory.take(info.Size()) {
		return nil, errNoRoom(payer.memory.available())
	}
	binary, err := readModule(file, info.Size())
	if err != nil {
		return nil, err
	}
	step := provider.Progress{Image: cfg.Image, Action: "compile", Item: filepath.Base(path), Total: int64(len(binary))}
	reported := false
	m, err := c.acquire(ctx, binary, payer, func() {
		reported = true
		cfg.Progress(step)
	})
	if err != nil {
		return nil, err
	}
	if !from.stamp.SettledBy(began) {
		from = origin{path: path} // the file may still change under this stamp, so use a stamp that matches no file
	}
	c.setOrigin(m, from)
	if reported {
		step.Done = step.Total
		cfg.Progress(step)
	}
	return m, nil
}

func (img image) names() []string { return slices.Sorted(maps.Keys(img)) }

// id returns a digest of the image's names and modules.
func (img image) id() string {
	hash := sha256.New()
	for _, name := range img.names() {
		fmt.Fprintf(hash, "%q %x\n", name, img[name].digest)
	}
	return fmt.Sprintf("sha256:%x", hash.Sum(nil))
}

func (img image) release(c *compiler) {
	for _, m := range img {
		c.release(m)
	}
}
