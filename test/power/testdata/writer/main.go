// Writer is the guest's part of the power test. Its input lists the files that it has synced
// before, as "PATH SIZE". For each it prints "has PATH SIZE SUM", where SUM covers the first SIZE bytes.
// Then, if it is given directories, it writes to them for ever, and prints "synced PATH SIZE SUM" after each sync.
//
//	writer SEED [DIR...]
package main

import (
	"crypto/sha256"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
)

const (
	largestFile = 96 << 10
	// logName is the file in each directory that every boot adds to.
	logName = "log"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func report(word, path string, data []byte) {
	fmt.Printf("%s %s %d %x\n", word, path, len(data), sha256.Sum256(data))
}

func main() {
	seed := os.Args[1]
	dirs := os.Args[2:]
	logs := reportEarlierFiles()
	source := rand.NewChaCha8(sha256.Sum256([]byte(seed)))
	random := rand.New(source)
	for i := 0; len(dirs) > 0; i++ {
		data := make([]byte, 1+random.IntN(largestFile))
		_, _ = source.Read(data) // it never fails
		dir := dirs[i%len(dirs)]
		path := filepath.Join(dir, fmt.Sprint(seed, "-", i))
		switch random.IntN(5) {
		case 0: // It promises nothing, and keeps the page cache dirty.
			check(os.WriteFile(path, data, 0o644))
			continue
		case 1:
			path = filepath.Join(dir, logName)
			syncFile(path, data, len(logs[path]))
			data = append(logs[path], data...)
			logs[path] = data
		case 2:
			syncFile(path+".new", data, 0)
			check(os.Rename(path+".new", path))
		case 3:
			check(os.Mkdir(path, 0o755))
			syncDir(dir)
			path = filepath.Join(path, "file")
			syncFile(path, data, 0)
		default:
			syncFile(path, data, 0)
		}
		syncDir(filepath.Dir(path))
		report("synced", path, data)
	}
}

// reportEarlierFiles returns the synced part of each log.
func reportEarlierFiles() map[string][]byte {
	logs := map[string][]byte{}
	for {
		var path string
		var size int
		if _, err := fmt.Scanln(&path, &size); err != nil {
			fmt.Println("checked")
			return logs
		}
		data, err := os.ReadFile(path)
		if err != nil {
			log.Print(err)
			continue
		}
		data = data[:min(size, len(data))]
		report("has", path, data)
		if filepath.Base(path) == logName {
			logs[path] = data
		}
	}
}

func syncFile(path string, data []byte, offset int) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	check(err)
	_, err = file.WriteAt(data, int64(offset))
	check(err)
	check(file.Sync())
	check(file.Close())
}

func syncDir(path string) {
	dir, err := os.Open(path)
	check(err)
	check(dir.Sync())
	check(dir.Close())
}
