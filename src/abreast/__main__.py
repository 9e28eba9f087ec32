from abreast.cli.main import main

raise SystemExit(main())
