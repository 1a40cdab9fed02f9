package main

import "os"

func init() { commands["sync"] = syncPath }

// syncPath syncs a file or a directory.
func syncPath(args []string) error {
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	return file.Sync()
}
