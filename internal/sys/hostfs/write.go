package hostfs

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
)

// DraftMark is in the name of a temporary file that is still being written.
const DraftMark = ".draft-"

// WriteFile creates or replaces the file at path atomically. Only this user can read the file.
func WriteFile(path string, data []byte) error {
	return replace(path, data, func(*os.File) error { return nil })
}

// WriteDurably is like WriteFile, but the file survives a power cut.
func WriteDurably(path string, data []byte) error {
	if err := replace(path, data, (*os.File).Sync); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// replace writes data to a temporary file, calls finish on that file, and renames it to path.
func replace(path string, data []byte, finish func(*os.File) error) error {
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+DraftMark)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	if _, err := draft.Write(data); err != nil {
		return errors.Join(err, draft.Close())
	}
	finishErr := finish(draft)
	closeErr := draft.Close()
	if err := errors.Join(finishErr, closeErr); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// SyncAndClose makes the contents of file durable, and closes file even if that fails.
func SyncAndClose(file *os.File) error {
	syncErr := file.Sync()
	closeErr := file.Close()
	return errors.Join(syncErr, closeErr)
}

// SyncFile makes the contents of the file at path durable.
func SyncFile(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return SyncAndClose(file)
}

// SyncDir makes the names in the directory at path durable.
func SyncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil // Windows has no call that syncs a directory
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return SyncAndClose(dir)
}
