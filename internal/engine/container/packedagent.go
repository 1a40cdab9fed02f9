//go:build linux

package container

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/klauspost/compress/zstd"

	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/provider"
)

// A guest's first process maps the agent's file, so a checkpoint holds a copy of that file, and can resume under any
// later build. The copy only ever runs inside the guest.

const (
	packedAgentFile = "sandbox-agent.zst"
	maxAgentSize    = 256 << 20
)

// A packedAgent is a compressed agent, and the digest of the program before compression.
type packedAgent struct {
	digest string
	data   []byte
}

// lastPacked saves each checkpoint from compressing the same program again.
var lastPacked atomic.Pointer[packedAgent]

// packAgent puts a compressed copy of the program at path in a checkpoint, and returns the program's digest.
func packAgent(path string, create provider.CreateFunc) (digest string, err error) {
	if digest, err = needs.Digest(path); err != nil {
		return "", err
	}
	packed := lastPacked.Load()
	if packed == nil || packed.digest != digest {
		program, err := os.ReadFile(path)
		if err != nil {
			return "", err
		}
		// NewWriter fails only for options that are not valid.
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
		packed = &packedAgent{digest, encoder.EncodeAll(program, nil)}
		lastPacked.Store(packed)
	}
	file, err := create(packedAgentFile)
	if err != nil {
		return "", err
	}
	return digest, copyAndClose(file, bytes.NewReader(packed.data))
}

func openPackedAgent(resume *provider.Resume) (io.ReadCloser, error) {
	if resume.Image == nil {
		return os.Open(filepath.Join(resume.Dir, packedAgentFile))
	}
	packed, err := resume.Image.Open(packedAgentFile)
	return io.NopCloser(packed), err
}

// agentFor returns the path of the agent that has a checkpoint's digest: the installed agent, or else the checkpoint's
// copy, which it unpacks.
func agentFor(digest, installed string, cfg provider.Config) (string, error) {
	if have, err := needs.Digest(installed); err != nil || have == digest {
		return installed, err
	}
	packed, err := openPackedAgent(cfg.Resume)
	if err != nil {
		return "", err
	}
	defer packed.Close()
	decoder, err := zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxAgentSize))
	if err != nil {
		return "", err
	}
	defer decoder.Close()
	path := filepath.Join(cfg.Dirs.Work, "agent")
	file, err := createNew(path, 0o755)
	if err != nil {
		return "", err
	}
	if err := copyAndClose(file, io.LimitReader(decoder, maxAgentSize)); err != nil {
		return "", fmt.Errorf("unpack the snapshot's agent: %w", err)
	}
	if have, err := needs.Digest(path); err != nil || have == digest {
		return path, err
	}
	return "", fmt.Errorf("%w: the snapshot's copy of the agent is not the one that it ran", provider.ErrIncompatible)
}

// createNew creates a file with exactly the given mode. It follows no link that a runtime may have left at path.
func createNew(path string, mode os.FileMode) (io.WriteCloser, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return nil, err
	}
	if err := file.Chmod(mode); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func copyAndClose(w io.WriteCloser, r io.Reader) error {
	_, err := io.Copy(w, r)
	return errors.Join(err, w.Close())
}
